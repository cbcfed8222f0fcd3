// Part of running.cpp: a plugin in the middle of an engine, made from the record that the build left of it.
// runtime/tensorrt/plugin_calls.py writes the record, and sdk/plugins.py adds the fields named "stoker.*".
#pragma once

#include "model.h"

namespace stoker {

inline std::string fromBase64(std::string const &text) {
    char const *digits = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    std::string bytes;
    uint32_t held = 0, bits = 0;
    for (char letter : text) {
        char const *digit = strchr(digits, letter);
        if (!digit) break;
        held = held << 6 | static_cast<uint32_t>(digit - digits), bits += 6;
        if (bits >= 8) bytes += static_cast<char>(held >> (bits -= 8));
    }
    return bytes;
}

// The C runtime answers the calls that concern a DLA.
inline bool isForDla(Json const &call) { return !call["name"].text.compare(0, 11, "stoker.dla."); }

inline Json recordOf(Json const &call) {
    if (call["name"].text != "tensorrt.plugin")
        refuse("the engine calls the Python function '%s', and so runs only from Python.", call["name"].text.c_str());
    std::string const &record = call["attributes"]["record"].text;
    return Json::parse(record.data(), record.size());
}

inline IPluginCreatorInterface &creatorFor(Json const &record) {
    char const *name = record.at(0).text.c_str(), *version = record.at(1).text.c_str();
    IPluginCreatorInterface *creator = ::getPluginRegistry()->getCreator(name, version, record.at(2).text.c_str());
    if (!creator)
        refuse(
            "the engine uses the plugin '%s' (version %s, namespace '%s'), whose creator is not registered. Link or "
            "load its library first.",
            name, version, record.at(2).text.c_str());
    return *creator;
}

// One plugin in one context.
class PluginCall final : IGpuAllocator, IPluginResourceContext {
   public:
    PluginCall(Model const &model, Json const &call, Reporter const &context) : mModel(model), mContext(context) {
        mName = call["attributes"]["name"].text;
        for (char const *side : {"inputs", "outputs"})
            for (Json const &place : call[side].items) {
                if (place["shape"].items.size() > Dims64::MAX_DIMS) fail("has a tensor of more than 8 axes");
                mPlaces.push_back({&place["address"], &place["shape"]});
                mOperands.push_back({typeNamed(place["dtype"].text.c_str(), mName.c_str()), kInvalidDims, {}, {}, {}});
            }
        mAddresses.resize(mPlaces.size());
        auto inputs = static_cast<int32_t>(call["inputs"].items.size());
        mAll = {mOperands.data(), inputs, static_cast<int32_t>(mPlaces.size()) - inputs, 1};
        create(recordOf(call), static_cast<int32_t>(call["attributes"]["tactic"].number));
    }

    ~PluginCall() override {
        if (!mV2) return;
        mPlugin->stokerDetach();
        mV2->terminate();
    }

    void run(stoker_context *context, int64_t const *words, cudaStream_t stream) {
        auto value = [words](Json const &operand) { return words[operand.at(0).number] + operand.at(1).number; };
        int32_t rows = 1;
        for (size_t at = 0; at < mPlaces.size(); at++) {
            Dims64 dims{};
            for (Json const &size : mPlaces[at].shape->items) {
                bool isBatch = mLacksBatch && &size == &mPlaces[at].shape->items[0];
                if (isBatch && !at) rows = static_cast<int32_t>(value(size));
                if (!isBatch) dims.d[dims.nbDims++] = value(size);
            }
            Operand &operand = mOperands[at];
            mIsConfigured = mIsConfigured && operand.dims == dims && rows == mAll.batchSize;
            operand.dims = operand.min = operand.opt = operand.max = dims;
            mAddresses[at] = reinterpret_cast<void *>(value(*mPlaces[at].address));
        }
        mAll.batchSize = rows;
        if (!mIsConfigured) {
            if (!mPlugin->stokerReshape(mAll)) fail("refused its new shapes");
            auto bytes = mKnownWorkspace >= 0 ? mKnownWorkspace : static_cast<int64_t>(mPlugin->stokerWorkspace(mAll));
            if (bytes > mWorkspace[1]) check(!core_resize(context, mWorkspace, bytes), ErrorCode::kFAILED_ALLOCATION);
            mIsConfigured = true;
        }
        void **inputs = mAddresses.data(), *workspace = reinterpret_cast<void *>(mWorkspace[0]);
        if (int32_t status = mPlugin->stokerEnqueue(mAll, inputs, inputs + mAll.nbInputs, workspace, stream))
            fail("returned " + std::to_string(status) + " from enqueue()");
    }

   private:
    struct Place {
        Json const *address, *shape;
    };

    [[noreturn]] void fail(std::string const &how) const {
        throw Failure{ErrorCode::kFAILED_EXECUTION, "the plugin '" + mName + "' " + how + "."};
    }

    void create(Json const &record, int32_t tactic) {
        std::string serialized;
        for (Json const &field : record.at(3).items) {
            std::string name = field.at(0).text, bytes = fromBase64(field.at(3).text);
            if (name == "stoker.serialized")
                serialized = bytes;
            else if (name == "stoker.lacks_batch")
                mLacksBatch = true;
            else if (name == "stoker.workspace" && bytes.size() == sizeof mKnownWorkspace)
                memcpy(&mKnownWorkspace, bytes.data(), bytes.size());
            else
                mFields.all.push_back({name, static_cast<PluginFieldType>(field.at(1).number), bytes});
        }
        IPluginCreatorInterface &creator = creatorFor(record);
        if (IPluginCreator *v2 = asV2(&creator)) {
            mSerialized = serialized, mNamespace = record.at(2).text;
            mV2.reset(v2->deserializePlugin(mName.c_str(), mSerialized.data(), mSerialized.size()));
            if (!mV2) fail("could not be deserialised");
            mV2->setPluginNamespace(mNamespace.c_str());
            if (mV2->initialize()) fail("failed in initialize()");
            (mPlugin = mV2.get())->stokerAttach(this);
            return;
        }
        auto &v3 = static_cast<IPluginCreatorV3One &>(creator);
        mOriginal.reset(v3.createPlugin(mName.c_str(), mFields.collection(mModel.caller), TensorRTPhase::kRUNTIME));
        if (!mOriginal || !mOriginal->stokerRuntime()) fail("could not be created");
        IPluginV3 *attached = mOriginal->stokerRuntime()->attachToContext(this);
        if (attached != mOriginal.get()) mAttached.reset(attached);
        if (!attached || attached->stokerRuntime()->setTactic(tactic)) fail("could not be attached to the context");
        mPlugin = attached;
    }

    void *allocate(uint64_t size, uint64_t, AllocatorFlags) override { return core_allocate(mModel.engine(), size); }
    void free(void *memory) override { core_free(mModel.engine(), memory); }
    IGpuAllocator *getGpuAllocator() const noexcept override { return const_cast<PluginCall *>(this); }
    IErrorRecorder *getErrorRecorder() const noexcept override { return mContext.getErrorRecorder(); }

    Model const &mModel;
    Reporter const &mContext;
    std::string mName, mSerialized, mNamespace; // A plugin may keep pointers into these.
    Fields mFields;
    std::unique_ptr<IPluginV2, void (*)(IPluginV2 *)> mV2{nullptr, [](IPluginV2 *plugin) { plugin->destroy(); }};
    std::unique_ptr<IPluginV3> mOriginal, mAttached;
    Plugin *mPlugin = nullptr;
    std::vector<Place> mPlaces;
    std::vector<Operand> mOperands;
    std::vector<void *> mAddresses;
    Operands mAll{};
    int64_t mWorkspace[2] = {}, mKnownWorkspace = -1;
    bool mLacksBatch = false, mIsConfigured = false;
};

} // namespace stoker
