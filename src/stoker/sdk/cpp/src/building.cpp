// The half of libnvinfer that builds engines, by forwarding each call to Python. sdk/server.py is the other end.
#include "callbacks.h"

#include <atomic>
#include <map>
#include <set>

#include "NvOnnxParser.h"

namespace stoker {
namespace {

Remote *create(std::string const &name) {
    using namespace nvonnxparser;
#define STOKER_CREATE(Class) \
    if (name == #Class) return new Class;
    STOKER_CLASSES(STOKER_CREATE)
    refuse("Python gave a %s, which these headers lack. Run `stoker sdk` again.", name.c_str());
}

int64_t bytesOf(DataType type, int64_t count) {
    bool isWord = type == DataType::kFLOAT || type == DataType::kINT32,
         isHalf = type == DataType::kHALF || type == DataType::kBF16;
    if (type == DataType::kINT4 || type == DataType::kFP4) return (count + 1) / 2;
    return count * (type == DataType::kINT64 ? 8 : isWord ? 4 : isHalf ? 2 : 1);
}

} // namespace

// One child process, and the handles to its objects. The builders of one device share it, so that they may share
// profiles and timing caches, and it ends with the last object that the program owns.
class Session final : public Link {
   public:
    static Remote *createBuilder(ILogger &logger, Caller caller) {
        struct Maker : Remote {
            explicit Maker(ILogger &log) { mLogger = &log; }
        } maker(logger);
        int device = caller.isHostOnly ? -1 : core_current_device();
        std::shared_ptr<Session> session = shared(caller, device);
        int32_t release[] = {caller.major, caller.minor, caller.patch};
        return session
            ->invoke(&maker, "createInferBuilder", "create_builder",
                     {Value::of(Value::kCallback, &logger, 0, "ILogger"), Value::of(Value::kText, STOKER_VERSION),
                      Value::of(Value::kInt32s, release, 3), Value::of(Value::kInteger, nullptr, device)})
            .address<Remote>();
    }

    Session(Caller caller, int device) : mCaller(caller), mDevice(device), mCallbacks(caller) {}

    ~Session() {
        while (!mObjects.empty()) forget(mObjects.begin()->first);
    }

    Value invoke(Remote const *target, char const *call, char const *member,
                 std::initializer_list<Value> arguments) noexcept override {
        std::lock_guard<std::recursive_mutex> lock(mLock);
        return attempt(*target, call, Value{}, [&] {
            Outgoing message;
            auto spelled = listOf(static_cast<int64_t>(arguments.size()),
                                  [&](int64_t at) { return spell(arguments.begin()[at], message); });
            Incoming reply = exchange(*target, member, spelled, message);
            return result(reply, *target);
        });
    }

    void release(Remote &object) noexcept override {
        std::shared_ptr<Session> last; // Goes after the lock does.
        std::lock_guard<std::recursive_mutex> lock(mLock);
        mObjects.erase(object.mHandle);
        try {
            Incoming reply = exchange(object, "release", "[]", {});
            for (Json const &handle : reply.json["result"].items) forget(handle.number);
        } catch (...) {
            // The child is gone, and an earlier call has said so.
        }
        if (object.mIsOwned && !--mOwned) last = std::move(mSelf);
    }

   private:
    static std::shared_ptr<Session> shared(Caller caller, int device) {
        static auto *const lock = new std::mutex;
        static auto *const sessions = new std::vector<std::weak_ptr<Session>>;
        std::lock_guard<std::mutex> held(*lock);
        for (size_t at = sessions->size(); at--;) {
            std::shared_ptr<Session> session = (*sessions)[at].lock();
            if (!session || !session->mIsUsable)
                sessions->erase(sessions->begin() + at);
            else if (session->mDevice == device && session->mCaller.major == caller.major &&
                     session->mProcess == getpid())
                return session;
        }
        auto session = std::make_shared<Session>(caller, device);
        sessions->push_back(session->mWeakSelf = session);
        return session;
    }

    void forget(int64_t handle) {
        auto found = mObjects.find(handle);
        if (found == mObjects.end()) return;
        found->second->mLink = nullptr;
        delete found->second;
        mObjects.erase(found);
    }

    // Sends a call, and answers the child's own calls until the result comes.
    Incoming exchange(Remote const &target, char const *member, std::string const &arguments, Outgoing const &message) {
        struct Watch {
            ~Watch() { session.mIsUsable = session.mChild.isAlive(); }
            Session &session;
        } watch{*this};
        mChild.send("{\"call\":" + quoted(member) + ",\"target\":" + number(target.mHandle) +
                        ",\"arguments\":" + arguments + "}",
                    message);
        for (;;) {
            Incoming incoming = mChild.receive();
            if (incoming.json["error"]) throw Failure{ErrorCode::kINVALID_ARGUMENT, incoming.json["error"].text};
            if (!incoming.json["call"]) return incoming;
            Outgoing reply;
            std::string json;
            try {
                json = "{\"result\":" + mCallbacks.answer(incoming, reply, target.getErrorRecorder()) + "}";
            } catch (...) {
                json = "{\"error\":" + quoted(currentFailure().reason) + "}";
            }
            mChild.send(json, reply);
        }
    }

    std::string spell(Remote const *object) const {
        if (!object) return "null";
        if (object->mLink != this)
            refuse("an argument comes from a builder for another device, or from one that has died.");
        return "{\"object\":" + number(object->mHandle) + "}";
    }

    std::string spell(Value const &x, Outgoing &message) {
        bool isArray = x.kind == Value::kBytes || x.kind == Value::kWeights || x.kind >= Value::kTensors;
        if (isArray && (x.integer < 0 || (x.integer && !x.pointer)))
            refuse("an array of %ld elements cannot lie at %p.", x.integer, x.pointer);
        switch (x.kind) {
        case Value::kNone: break;
        case Value::kBool: return x.integer ? "true" : "false";
        case Value::kInteger: return number(x.integer);
        case Value::kReal: return real(x.real);
        case Value::kEnum: return "{\"enum\":" + listOf({quoted(x.name), number(x.integer)}) + "}";
        case Value::kText: return x.pointer ? quoted(x.address<char>()) : "null";
        case Value::kBytes: return message.refer(x.pointer, static_cast<uint64_t>(x.integer));
        case Value::kDims:
            if (x.dims.nbDims < 0 || x.dims.nbDims > Dims64::MAX_DIMS)
                refuse("a shape cannot have %d axes.", x.dims.nbDims);
            return listOf(x.dims.nbDims, [&](int64_t axis) { return number(x.dims.d[axis]); });
        case Value::kWeights:
            return "{\"weights\":" +
                   listOf({number(static_cast<int32_t>(x.type)), number(x.pointer), number(x.integer),
                           message.refer(x.pointer, static_cast<uint64_t>(bytesOf(x.type, x.integer)))}) +
                   "}";
        case Value::kObject: return spell(x.address<Remote>());
        case Value::kCallback:
            return x.pointer ? "{\"callback\":" + listOf({quoted(x.name), number(x.pointer)}) + "}" : "null";
        case Value::kPluginV2:
            return mCallbacks.hold(HeldPlugin::cloned(x.address<IPluginV2>(), nullptr, mCaller), message);
        case Value::kPluginV3:
            return mCallbacks.hold(HeldPlugin::cloned(nullptr, x.address<IPluginV3>(), mCaller), message);
        case Value::kTensors: return listOf(x.integer, [&](int64_t at) { return spell(x.address<ITensor *>()[at]); });
        case Value::kFloats: return listOf(x.integer, [&](int64_t at) { return real(x.address<float>()[at]); });
        case Value::kInt32s: return listOf(x.integer, [&](int64_t at) { return number(x.address<int32_t>()[at]); });
        case Value::kInt64s: return listOf(x.integer, [&](int64_t at) { return number(x.address<int64_t>()[at]); });
        case Value::kTexts:
            return listOf(x.integer, [&](int64_t at) { return quoted(orEmpty(x.address<char *>()[at])); });
        }
        return "null";
    }

    // The caller knows which of the value's members it wants. Texts and arrays stay until the session ends.
    Value result(Incoming &reply, Remote const &target) {
        Json const &json = reply.json["result"], &weights = json["weights"];
        Value value = Value::of(json ? Value::kInteger : Value::kNone, nullptr, json.number);
        value.real = static_cast<double>(json.number);
        if (json["real"]) {
            memcpy(&value.real, &json["real"].number, sizeof value.real);
            value.integer = value.real > -9e18 && value.real < 9e18 ? static_cast<int64_t>(value.real) : 0;
        } else if (json["text"]) {
            value.pointer = mKept.insert(json["text"].text).first->c_str();
        } else if (json["dims"]) {
            value.dims = json["dims"].dims();
        } else if (json["address"]) {
            value.pointer = reinterpret_cast<void *>(json["address"].number);
        } else if (json["bytes"]) {
            value.pointer = static_cast<IHostMemory *>(new HostMemory(std::move(reply.bytes(json))));
        } else if (json["object"]) {
            value.pointer = object(json["object"], target);
        } else if (weights) {
            value.type = static_cast<DataType>(weights.at(0).number), value.integer = weights.at(2).number;
            value.pointer = reinterpret_cast<void *>(weights.at(1).number);
            if (weights.at(3)) value.pointer = mKept.insert(std::move(reply.bytes(weights.at(3)))).first->data();
        }
        return value;
    }

    // From its handle, its class, and whether the program owns it.
    Remote *object(Json const &described, Remote const &maker) {
        auto found = mObjects.find(described.at(0).number);
        if (found != mObjects.end()) return found->second;
        Remote *made = create(described.at(1).text);
        made->mLink = this, made->mHandle = described.at(0).number, made->mIsOwned = described.at(2).number;
        made->mLogger = maker.getLogger();
        if (made->mIsOwned) made->setErrorRecorder(maker.getErrorRecorder()), mOwned++, mSelf = mWeakSelf.lock();
        return mObjects[made->mHandle] = made;
    }

    Caller mCaller;
    int mDevice;
    pid_t mProcess = getpid();
    std::atomic<bool> mIsUsable{true};
    std::recursive_mutex mLock; // A callback may call the API in turn.
    Callbacks mCallbacks;
    Child mChild;
    std::map<int64_t, Remote *> mObjects;
    std::set<std::string> mKept;
    int64_t mOwned = 0;
    std::shared_ptr<Session> mSelf; // While the program owns any object.
    std::weak_ptr<Session> mWeakSelf;
};

} // namespace stoker

stoker::Remote *stokerCreateBuilder(nvinfer1::ILogger &logger, stoker::Caller caller) noexcept {
    stoker::noteLogger(logger);
    return stoker::Session::createBuilder(logger, caller);
}
