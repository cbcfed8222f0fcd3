// Part of running.cpp: IExecutionContext.
#pragma once

#include <atomic>

#include "execution.h"

namespace stoker {

class Context final : public IExecutionContext {
   public:
    // `original` is the program's engine, and `spare` stands in for it once the program has deleted that.
    Context(std::shared_ptr<Model const> model, std::weak_ptr<ICudaEngine> original, std::unique_ptr<ICudaEngine> spare)
        : mModel(std::move(model)), mOriginal(std::move(original)), mSpare(std::move(spare)), mRun(*mModel) {
        reportAs(*mSpare);
        mRun.attachPlugins(*this);
    }

    ICudaEngine const &getEngine() const noexcept override {
        auto original = mOriginal.lock();
        return original ? *original : *mSpare;
    }
    void setName(char const *name) noexcept override { mName = orEmpty(name); }
    char const *getName() const noexcept override { return mName.c_str(); }

    bool enqueueV3(cudaStream_t stream) noexcept override {
        return run("IExecutionContext::enqueueV3", 1, nullptr, stream, mInputConsumed, mWaits);
    }
    bool enqueue(int32_t rows, void *const *bindings, cudaStream_t stream, cudaEvent_t *event) noexcept override {
        return run("IExecutionContext::enqueueV2", rows, ofProfile(bindings), stream, event ? *event : mInputConsumed,
                   mWaits);
    }
    bool execute(int32_t rows, void *const *bindings) noexcept override {
        if (mModel->caller.major < 10) bindings = ofProfile(bindings);
        return run("IExecutionContext::executeV2", rows, bindings, nullptr, mInputConsumed, true);
    }

    bool setTensorAddress(char const *name, void *address) noexcept override {
        return attempt(*this, "IExecutionContext::setTensorAddress", false, [&] {
            Tensor const &tensor = mModel->named(name);
            return mRun.slot(tensor).ownValues.clear(), mRun.setAddress(tensor, address), true;
        });
    }

    void *getOutputTensorAddress(char const *name) const noexcept override {
        return attempt<void *>(*this, "IExecutionContext::getTensorAddress", nullptr,
                               [&] { return mRun.slot(mModel->named(name)).address; });
    }

    int32_t inferShapes(int32_t room, char const **names) noexcept override {
        return attempt(*this, "IExecutionContext::inferShapes", -1, [&] {
            int32_t count = 0;
            for (Tensor const &tensor : mModel->tensors)
                if (mRun.isMissing(tensor) && count++ < room && names) names[count - 1] = tensor.name;
            if (!count) mRun.resolve();
            return count;
        });
    }

    bool allInputDimensionsSpecified() const noexcept override {
        for (Tensor const &tensor : mModel->tensors)
            if (tensor.isInput() && !mRun.slot(tensor).hasShape) return false;
        return true;
    }

    bool allInputShapesSpecified() const noexcept override {
        for (Tensor const &tensor : mModel->tensors)
            if (tensor.isShapeInput && !mRun.slot(tensor).address) return false;
        return true;
    }

    int64_t getMaxOutputSize(char const *name) const noexcept override {
        return attempt<int64_t>(*this, "IExecutionContext::getMaxOutputSize", -1, [&] {
            Tensor const &tensor = output(name);
            Dims64 dims = mRun.shape(tensor);
            bool isLate = !isKnown(tensor.dims) && (!isKnown(dims) || core_is_late(mRun.context(), tensor.number));
            if (!isLate) return tensor.bytes(dims, std::max(mModel->maxRows, 1));
            if (tensor.limit < 0)
                refuse("the size of '%s' has no bound. Give it an output allocator, or add a profile.", name);
            return tensor.limit * tensor.bytesPerComponent;
        });
    }

    bool setOutputAllocator(char const *name, IOutputAllocator *allocator) noexcept override {
        return attempt(*this, "IExecutionContext::setOutputAllocator", false,
                       [&] { return mRun.setAllocator(output(name), allocator), true; });
    }

    IOutputAllocator *getOutputAllocator(char const *name) const noexcept override {
        Tensor const *tensor = mModel->find(name);
        return tensor ? mRun.slot(*tensor).allocator : nullptr;
    }

    bool setInputShapeBinding(int32_t index, int32_t const *values) noexcept override {
        return attempt(*this, "IExecutionContext::setInputShapeBinding", false, [&] {
            Tensor const &tensor = shapeInput(index, values);
            Execution::Slot &held = mRun.slot(tensor);
            Shape wide(values, values + volume(held.dims.d, held.dims.nbDims));
            void const *source = tensor.type == DataType::kINT32 ? static_cast<void const *>(values) : wide.data();
            held.ownValues.assign(static_cast<char const *>(source), wide.size() * tensor.bytesPerComponent);
            mRun.setAddress(tensor, &held.ownValues[0]);
            return mRun.values(tensor), true;
        });
    }

    bool getShapeBinding(int32_t index, int32_t *values) const noexcept override {
        return attempt(*this, "IExecutionContext::getShapeBinding", false, [&] {
            for (int64_t value : mRun.values(shapeInput(index, values))) *values++ = static_cast<int32_t>(value);
            return true;
        });
    }

    bool setOptimizationProfile(int32_t profile) noexcept override {
        return attempt(*this, "IExecutionContext::setOptimizationProfileAsync", false,
                       [&] { return mRun.selectProfile(profile), true; });
    }
    int32_t getOptimizationProfile() const noexcept override { return mRun.profile; }

    void setProfiler(IProfiler *profiler) noexcept override { mProfiler = profiler, mRun.isSteady = false; }
    IProfiler *getProfiler() const noexcept override { return mProfiler; }

    bool reportToProfiler() const noexcept override {
        for (size_t layer = 0; mProfiler && layer < mRun.layerNanoseconds.size(); layer++)
            mProfiler->reportLayerTime(mModel->layers.at(layer)["name"].text.c_str(),
                                       static_cast<float>(mRun.layerNanoseconds[layer]) / 1e6F);
        return mProfiler && !mRun.layerNanoseconds.empty();
    }

    size_t updateDeviceMemorySizeForShapes() noexcept override {
        return attempt<size_t>(*this, "IExecutionContext::updateDeviceMemorySizeForShapes", 0,
                               [&] { return mRun.resolve(), core_arena_bytes(mRun.context()); });
    }

   private:
    bool run(char const *call, int32_t rows, void *const *bindings, cudaStream_t stream, cudaEvent_t event,
             bool waits) noexcept {
        if (mIsBusy.exchange(true, std::memory_order_acquire)) return refuseSecondThread(call, bindings, stream);
        bool hasRun = true;
        try {
            if (bindings) bind(bindings, rows);
            mRun.setRows(rows);
            mRun.run(stream, mProfiler != nullptr);
            if (event) check(!core_record(mModel->engine(), event, stream));
            if (waits) check(!stoker_synchronize(mRun.context(), stream));
            if (mProfiler && mEmitsProfile) reportToProfiler();
        } catch (...) {
            Failure failure = currentFailure();
            attempt(*this, call, false, [&] { return mRun.poison(stream), true; });
            report(*this, call, failure);
            hasRun = false;
        }
        mIsBusy.store(false, std::memory_order_release);
        return hasRun;
    }

    // Releases 7 and 8 list the bindings of every profile, and later ones each tensor once.
    void *const *ofProfile(void *const *bindings) const {
        return bindings ? bindings + mRun.profile * mModel->tensors.size() : nullptr;
    }

    // Whatever fails, what is poisoned must be this call's rows at this call's addresses.
    void bind(void *const *bindings, int32_t rows) {
        std::exception_ptr first;
        for (Tensor const &tensor : mModel->tensors) {
            try {
                if (mRun.slot(tensor).ownValues.empty()) mRun.setAddress(tensor, *bindings);
            } catch (...) {
                if (!first) first = std::current_exception();
            }
            bindings++;
        }
        if (first) mRun.setRows(rows), std::rethrow_exception(first);
    }

    // The first thread is not disturbed, so only outputs of a fixed size that it does not use are poisoned.
    bool refuseSecondThread(char const *call, void *const *bindings, cudaStream_t stream) noexcept {
        for (size_t at = 0; bindings && at < mModel->tensors.size(); at++) {
            Tensor const &tensor = mModel->tensors[at];
            void *address = bindings[at];
            if (!tensor.isInput() && isKnown(tensor.dims) && address && address != mRun.slots[at].address)
                core_poison(mModel->engine(), tensor.number, address, tensor.bytes(tensor.dims, 1), stream);
        }
        char const *reason = "the context is in use by another thread. Give each thread a context of its own.";
        return report(*this, call, {ErrorCode::kINVALID_STATE, reason}), false;
    }

    Tensor const &output(char const *name) const {
        Tensor const &tensor = mModel->named(name);
        if (tensor.isInput()) refuse("'%s' is an input, not an output.", name);
        return tensor;
    }

    Tensor const &shapeInput(int32_t index, void const *values) const {
        Tensor const &tensor = mModel->bound(index);
        bool isInteger = tensor.type == DataType::kINT32 || tensor.type == DataType::kINT64;
        if (!tensor.isShapeInput || !isInteger) refuse("'%s' is not a shape input of integers.", tensor.name);
        if (!values || !mRun.slot(tensor).hasShape)
            refuse("'%s' needs a shape, and memory for its values.", tensor.name);
        return tensor;
    }

    bool setShape(char const *name, Dims64 const &dims) noexcept override {
        return attempt(*this, "IExecutionContext::setInputShape", false,
                       [&] { return mRun.setShape(mModel->named(name), dims), true; });
    }

    Dims64 shape(char const *name) const noexcept override {
        return attempt(*this, "IExecutionContext::getTensorShape", kInvalidDims,
                       [&] { return mRun.shape(mModel->named(name)); });
    }

    // In elements, each of which holds all the lanes of a vectorised format.
    Dims64 strides(char const *name) const noexcept override {
        return attempt(*this, "IExecutionContext::getTensorStrides", kInvalidDims, [&] {
            Tensor const &tensor = mModel->named(name);
            Dims64 dims = mRun.shape(tensor), result = dims;
            int32_t channels = tensor.layout.fromEnd ? dims.nbDims - tensor.layout.fromEnd : -1;
            int64_t stride = 1, lanes = tensor.layout.lanes;
            auto step = [&](int32_t axis) {
                int64_t size = axis == channels && lanes > 1 ? (dims.d[axis] + lanes - 1) / lanes : dims.d[axis];
                result.d[axis] = stride, stride = stride < 0 || size < 0 ? -1 : stride * size;
            };
            if (tensor.layout.isLast) step(channels);
            for (int32_t axis = dims.nbDims; axis--;)
                if (!tensor.layout.isLast || axis != channels) step(axis);
            return result;
        });
    }

    std::shared_ptr<Model const> mModel;
    std::weak_ptr<ICudaEngine> mOriginal;
    std::unique_ptr<ICudaEngine> mSpare;
    mutable Execution mRun;
    std::atomic<bool> mIsBusy{false};
    IProfiler *mProfiler = nullptr;
    std::string mName;
};

} // namespace stoker
