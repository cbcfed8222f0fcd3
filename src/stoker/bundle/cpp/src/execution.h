// Part of running.cpp: the one state behind both of a context's APIs. Here failures are exceptions.
// runtime/tensorrt/execution.py is its twin.
#pragma once

#include "model.h"
#include "plugin_calls.h"

namespace stoker {

class Execution {
   public:
    struct Span {
        void *address;
        int64_t bytes;
    };

    struct Slot {
        void *address = nullptr;
        Dims64 dims{};
        bool hasShape = false, isAllocated = false;
        int64_t rank = -1;
        std::string refusal; // Of the last shape. Programs ignore it, and the earlier shape would give an old answer.
        std::string ownValues, staged;
        IOutputAllocator *allocator = nullptr;
        int64_t bytes = 0;    // Of an output, in this run.
        Span written[8] = {}; // Where the last runs left their results, newest first.
    };

    explicit Execution(Model const &model_) : model(model_), slots(model_.tensors.size()) {
        mContext.reset(stoker_create_context(model.engine()));
        check(mContext != nullptr, ErrorCode::kFAILED_ALLOCATION);
        core_listen(context(), &mListener);
        forgetShapes();
    }

    ~Execution() {
        core_step(context(), 0);
        mContext.reset(); // This waits for the work in flight, which may be a plugin's.
    }

    void attachPlugins(Reporter const &owner) {
        for (Json const &call : model.calls.items)
            mPlugins.emplace_back(isForDla(call) ? nullptr : new PluginCall(model, call, owner));
    }

    stoker_context *context() const { return mContext.get(); }
    Slot &slot(Tensor const &tensor) { return slots[&tensor - model.tensors.data()]; }

    void selectProfile(int32_t wanted) {
        model.boundOf(wanted, {});
        if (wanted != profile) profile = wanted, forgetShapes();
    }

    // Too many rows are refused, and those that the engine has are then poisoned.
    void setRows(int32_t wanted) {
        if (wanted == mRows || !model.maxRows) return;
        mRows = std::min(std::max(wanted, 1), model.maxRows);
        forgetShapes();
        if (wanted != mRows)
            refuse(
                "batchSize is %d, and the engine takes 1 to %d. Call setMaxBatchSize() before the build; or, if the "
                "batch is among the input's axes, call enqueueV2().",
                wanted, model.maxRows);
    }

    void setShape(Tensor const &tensor, Dims64 const &dims) {
        Slot &held = slot(tensor);
        if (!tensor.isInput()) refuse("'%s' is an output, whose shape follows from the inputs'.", tensor.name);
        if (held.hasShape && held.dims == dims && held.refusal.empty()) return;
        Dims64 const &least = tensor.shapes[3 * profile], &most = tensor.shapes[3 * profile + 2];
        bool fits = dims.nbDims == tensor.dims.nbDims, isAllowed = true;
        for (int32_t axis = 0; fits && axis < dims.nbDims; axis++) {
            int64_t size = dims.d[axis], fixed = tensor.dims.d[axis];
            fits = size >= 0 && (fixed < 0 || size == fixed);
            isAllowed = isAllowed && (!tensor.isBounded[profile] || (least.d[axis] <= size && size <= most.d[axis]));
        }
        isSteady = false;
        if (fits && isAllowed) return apply(tensor, dims);
        std::string reason = "input '" + std::string(tensor.name) + "' cannot have the shape " + spelled(dims) + ": " +
                             (fits ? "optimization profile " + std::to_string(profile) + " allows " + spelled(least) +
                                         " to " + spelled(most) + "."
                                   : "the engine takes " + spelled(tensor.dims) + ", where -1 is any size.");
        if (!isKnown(tensor.dims)) held.refusal = reason;
        refuse("%s", reason.c_str());
    }

    void setAddress(Tensor const &tensor, void *address, int64_t capacity = INT64_MAX) {
        Slot &held = slot(tensor);
        if (held.address == address && capacity == INT64_MAX && !held.isAllocated) return;
        held.address = nullptr, held.isAllocated = false;
        bool wasSteady = isSteady;
        isSteady = false;
        if (!tensor.isShapeInput) {
            stoker_set_address(context(), tensor.number, nullptr, 0);
            if (mMayBeMisplaced && address && core_is_on_gpu(address))
                refuse(
                    "the address of '%s' is the GPU's, and the engine runs on the CPU. Build it on this machine, "
                    "or with --target for its GPU.",
                    tensor.name);
            check(!stoker_set_address(context(), tensor.number, address, static_cast<size_t>(capacity)),
                  ErrorCode::kINVALID_ARGUMENT);
        }
        held.address = address, isSteady = wasSteady && address;
    }

    void setAllocator(Tensor const &tensor, IOutputAllocator *allocator) {
        Slot &held = slot(tensor);
        if (held.allocator != allocator && held.isAllocated) setAddress(tensor, nullptr); // It goes with its allocator.
        held.allocator = allocator, isSteady = false;
    }

    // What a shape input of integers holds now.
    Shape values(Tensor const &tensor) {
        Slot const &held = slot(tensor);
        auto count = volume(held.dims.d, held.dims.nbDims);
        if (count && !held.address) refuse("the values of shape input '%s' have not been set.", tensor.name);
        auto narrow = static_cast<int32_t const *>(held.address);
        auto wide = static_cast<int64_t const *>(held.address);
        Shape found = tensor.type == DataType::kINT32 ? Shape(narrow, narrow + count) : Shape(wide, wide + count);
        Shape const &least = tensor.values[3 * profile], &most = tensor.values[3 * profile + 2];
        for (size_t at = 0; at < std::min(found.size(), least.size()); at++)
            if (found[at] < least[at] || found[at] > most[at])
                refuse("shape input '%s' holds %ld at %zu, and optimization profile %d allows %ld to %ld.", tensor.name,
                       found[at], at, profile, least[at], most[at]);
        return found;
    }

    bool isMissing(Tensor const &tensor) {
        return tensor.isInput() && (!slot(tensor).hasShape || (tensor.isShapeInput && !slot(tensor).address));
    }

    bool isComplete() {
        return std::none_of(model.tensors.begin(), model.tensors.end(), [&](Tensor const &x) { return isMissing(x); });
    }

    void resolve(cudaStream_t stream = nullptr) {
        for (Tensor const &tensor : model.tensors) {
            Slot const &held = slot(tensor);
            if (!held.refusal.empty()) refuse("the last shape given was refused: %s", held.refusal.c_str());
            if (tensor.isInput() && !held.hasShape) refuse("the shape of input '%s' has not been set.", tensor.name);
            if (tensor.isShapeInput) stage(tensor, stream);
        }
        if (!model.tensors.back().isInput()) resolved(model.tensors.back());
    }

    Dims64 shape(Tensor const &tensor) {
        if (tensor.isInput() || isKnown(tensor.dims) || !isComplete()) return inItsRank(tensor, slot(tensor).dims);
        resolve();
        return inItsRank(tensor, resolved(tensor));
    }

    // While `isSteady`, a run needs nothing of this class but to note where its results lie.
    void run(cudaStream_t stream, bool isStepping) {
        mStream = stream;
        if (isSteady) {
            mIsResolved = true;
            finish(stoker_enqueue(context(), stream));
            return noteResults();
        }
        mIsResolved = false;
        resolve(stream);
        bool isPlain = !isStepping;
        for (Tensor const &tensor : model.tensors) isPlain = measure(tensor) && isPlain;
        mIsResolved = true;
        for (Tensor const &tensor : model.tensors) place(tensor);
        check(!core_step(context(), isStepping));
        layerNanoseconds.assign(isStepping ? model.layers.items.size() : 0, 0);
        finish(stoker_enqueue(context(), stream));
        noteResults();
        for (Tensor const &tensor : model.tensors) {
            Slot &held = slot(tensor);
            if (tensor.rankTensor >= 0)
                check(!stoker_read(context(), tensor.rankTensor, &(held.rank = 0), sizeof held.rank, stream));
            if (held.allocator) held.allocator->stokerNotify(tensor.name, inItsRank(tensor, resolved(tensor)));
        }
        isSteady = isPlain;
    }

    // Overwrites the outputs. Where a size is unknown, an earlier run's result goes, if one lies there.
    void poison(cudaStream_t stream) {
        for (Tensor const &tensor : model.tensors) {
            Slot const &held = slot(tensor);
            if (tensor.isInput() || !held.address) continue;
            int64_t bytes = isKnown(tensor.dims) ? tensor.bytes(tensor.dims, mRows) : mIsResolved ? held.bytes : -1;
            for (Span const &span : held.written)
                if ((bytes < 0 || held.isAllocated) && span.address == held.address) bytes = span.bytes;
            if (bytes > 0 && !liesInAnInput(held.address, bytes))
                core_poison(model.engine(), tensor.number, held.address, bytes, stream);
        }
        isSteady = mIsResolved = false;
    }

    Model const &model;
    std::vector<Slot> slots;
    std::vector<int64_t> layerNanoseconds;
    int32_t profile = 0;
    bool isSteady = false;

   private:
    void forgetShapes() {
        isSteady = mIsResolved = false;
        for (Tensor const &tensor : model.tensors) {
            Slot &held = slot(tensor);
            held.dims = tensor.dims, held.hasShape = false, held.refusal.clear();
            if (tensor.isInput() && isKnown(tensor.dims)) apply(tensor, tensor.dims);
        }
    }

    void apply(Tensor const &tensor, Dims64 const &dims) {
        Shape shape = tensor.toEngine(dims, mRows);
        check(!stoker_set_shape(context(), tensor.number, shape.data(), static_cast<int>(shape.size())),
              ErrorCode::kINVALID_ARGUMENT);
        Slot &held = slot(tensor);
        held.dims = dims, held.hasShape = true, held.refusal.clear(), held.staged.clear();
        for (Slot &each : slots) each.rank = -1;
        mIsResolved = false;
    }

    // The plan reads a shape input in its own type, from its own memory.
    void stage(Tensor const &tensor, cudaStream_t stream) {
        Slot &held = slot(tensor);
        bool isInteger = tensor.type == DataType::kINT32 || tensor.type == DataType::kINT64;
        Shape wide = isInteger ? values(tensor) : Shape();
        auto size = static_cast<size_t>(volume(held.dims.d, held.dims.nbDims)) * tensor.info->element_bytes;
        void const *source = isInteger && tensor.info->element_bytes == 8 ? wide.data() : held.address;
        if (size && !source) refuse("the values of shape input '%s' have not been set.", tensor.name);
        if (!size || (held.staged.size() == size && !memcmp(held.staged.data(), source, size))) return;
        held.staged.clear();
        check(!stoker_write(context(), tensor.number, source, size, stream));
        held.staged.assign(static_cast<char const *>(source), size);
    }

    Dims64 resolved(Tensor const &tensor) {
        int64_t shape[STOKER_MAX_RANK];
        check(stoker_get_shape(context(), tensor.number, shape) >= 0, ErrorCode::kINVALID_ARGUMENT);
        return tensor.fromEngine(shape);
    }

    Dims64 inItsRank(Tensor const &tensor, Dims64 dims) {
        int64_t rank = slot(tensor).rank;
        if (rank < 0 || rank > dims.nbDims) return dims;
        std::copy(dims.d + dims.nbDims - rank, dims.d + dims.nbDims, dims.d);
        return dims.nbDims = static_cast<int32_t>(rank), dims;
    }

    // Notes the size, and says whether the tensor needs nothing more in later runs of these shapes.
    bool measure(Tensor const &tensor) {
        Slot &held = slot(tensor);
        bool isLate = !tensor.isInput() && core_is_late(context(), tensor.number);
        held.bytes = isLate ? -1 : tensor.bytes(tensor.isInput() ? held.dims : resolved(tensor), mRows);
        return !isLate && !held.allocator && !tensor.isShapeInput && tensor.rankTensor < 0;
    }

    void place(Tensor const &tensor) {
        Slot &held = slot(tensor);
        if (held.allocator && held.bytes >= 0) allocate(tensor);
        if (held.bytes > 0 && !held.address) refuse("the address of '%s' has not been set.", tensor.name);
    }

    void allocate(Tensor const &tensor) {
        Slot &held = slot(tensor);
        void *old = held.address;
        setAddress(tensor, nullptr); // The allocator may free that memory, even if it then fails.
        std::fill(std::begin(held.written), std::end(held.written), Span{});
        auto size = static_cast<uint64_t>(std::max<int64_t>(held.bytes, 1));
        void *address = held.allocator->reallocateOutputAsync(tensor.name, old, size, 256, mStream);
        if (held.bytes && !address)
            throw Failure{ErrorCode::kFAILED_ALLOCATION, "the output allocator gave no memory for '" +
                                                             (tensor.name + ("' (" + std::to_string(size))) +
                                                             " bytes)."};
        setAddress(tensor, address, held.bytes);
        held.isAllocated = true, held.written[0] = {address, held.bytes};
    }

    void placeLate(int number, int64_t bytes) {
        for (Tensor const &tensor : model.tensors) {
            if (tensor.number != number) continue;
            Slot &held = slot(tensor);
            held.bytes = bytes;
            if (held.allocator) allocate(tensor);
            if (bytes && !held.address) refuse("output '%s' has no address, and no allocator.", tensor.name);
        }
    }

    void noteResults() {
        for (size_t at = slots.size(); at-- && !model.tensors[at].isInput();) {
            Slot &held = slots[at];
            Span *same = held.written;
            while (same->address != held.address && same + 1 != std::end(held.written)) same++;
            std::copy_backward(held.written, same, same + 1);
            held.written[0] = {held.address, held.bytes};
        }
    }

    bool liesInAnInput(void *address, int64_t bytes) {
        auto start = reinterpret_cast<intptr_t>(address);
        return std::any_of(model.tensors.begin(), model.tensors.end(), [&](Tensor const &tensor) {
            Slot const &held = slot(tensor);
            auto other = reinterpret_cast<intptr_t>(held.address);
            if (!tensor.isInput() || !other) return false;
            return other < start + bytes &&
                   start < other + std::max<int64_t>(held.hasShape ? tensor.bytes(held.dims, mRows) : 0, 1);
        });
    }

    void finish(int result) {
        if (result && std::exchange(mHasFailure, false)) throw mFailure;
        check(!result);
    }

    // No exception may pass through the plan's machine code.
    template <typename Body>
    static int guarded(void *owner, Body body) noexcept {
        auto &self = *static_cast<Execution *>(owner);
        try {
            return body(self), 0;
        } catch (...) {
            return self.mFailure = currentFailure(), self.mHasFailure = true, -1;
        }
    }

    static int onPlace(void *owner, int tensor, int64_t bytes) {
        return guarded(owner, [&](Execution &self) { self.placeLate(tensor, bytes); });
    }

    static int onCall(void *owner, int64_t number, int64_t const *words) {
        return guarded(owner,
                       [&](Execution &self) { self.mPlugins.at(number)->run(self.context(), words, self.mStream); });
    }

    static int onPause(void *owner, int64_t layer, int64_t nanoseconds) {
        return guarded(owner, [&](Execution &self) { self.layerNanoseconds.at(layer) += nanoseconds; });
    }

    std::vector<std::unique_ptr<PluginCall>> mPlugins;
    std::unique_ptr<stoker_context, void (*)(stoker_context *)> mContext{nullptr, stoker_free_context};
    core_listener mListener{onPlace, onCall, onPause, this};
    cudaStream_t mStream = nullptr;
    int32_t mRows = 1;
    Failure mFailure;
    bool mHasFailure = false, mIsResolved = false;
    bool mMayBeMisplaced =
        !model.caller.isHostOnly && stoker_engine_device(model.engine()) == STOKER_CPU && core_has_driver();
};

} // namespace stoker
