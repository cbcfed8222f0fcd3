// Running engines: the runtime, the engine and its contexts, by tensor name and by binding index.
//
// A call that fails logs why, and returns false, null, -1 or a shape of rank -1. Objects may be deleted in any order.
#pragma once

#include "NvInferLegacyDims.h"
#include "NvInferRuntimePlugin.h"
#include "StokerPluginV3.h"

// A setting that concerns TensorRT's insides. It is stored and read back, and changes no result.
#define STOKER_IDLE(Result, Name, Type, initial)        \
   private:                                             \
    Type m##Name = initial;                             \
                                                        \
   public:                                              \
    Type get##Name() const noexcept { return m##Name; } \
    Result set##Name(Type value) noexcept {             \
        m##Name = value;                                \
        return static_cast<Result>(true);               \
    }

namespace stoker {

// An input or output. That of an unknown name has the mode kNONE and a shape of rank -1.
struct Binding {
    char const *name, *formatDesc;
    nvinfer1::TensorIOMode mode;
    nvinfer1::DataType type;
    nvinfer1::TensorFormat format;
    nvinfer1::Dims64 dims;
    int32_t bytesPerComponent, componentsPerElement, vectorizedDim;
    bool isShapeInput;
};

} // namespace stoker

namespace nvinfer1 {

class IExecutionContext;
class IPluginFactory;

class IOutputAllocator : public IVersionedInterface {
   public:
    STOKER_INTERFACE("IOutputAllocator")
    virtual int32_t getInterfaceVersion() const { return 1; }
    virtual void *reallocateOutput(char const *, void *, uint64_t, uint64_t) { return nullptr; }
    virtual void *reallocateOutputAsync(char const *name, void *memory, uint64_t size, uint64_t alignment,
                                        cudaStream_t) {
        return reallocateOutput(name, memory, size, alignment);
    }
    virtual void notifyShape(char const *name, Dims const &dims) = 0;
    virtual void stokerNotify(char const *name, Dims64 const &dims) {
        notifyShape(name, stoker::converted<stoker::Extent>(dims));
    }
};

// Never called: Stoker's layers are fused beyond the tensors that a network marks.
class IDebugListener : public IVersionedInterface {
   public:
    STOKER_INTERFACE("IDebugListener")
    virtual bool processDebugTensor(void const *address, TensorLocation location, DataType type, Dims const &dims,
                                    char const *name, cudaStream_t stream) = 0;
};

// An engine is always serialised whole.
class ISerializationConfig : public INoCopy {
   public:
    ~ISerializationConfig() override = default;
    bool setFlag(SerializationFlag flag) noexcept { return setFlags(mFlags | 1U << static_cast<int32_t>(flag)); }
    bool clearFlag(SerializationFlag flag) noexcept { return setFlags(mFlags & ~(1U << static_cast<int32_t>(flag))); }
    bool getFlag(SerializationFlag flag) const noexcept { return mFlags >> static_cast<int32_t>(flag) & 1U; }
    STOKER_IDLE(bool, Flags, SerializationFlags, 0)
};

class IRuntimeConfig : public INoCopy {
   public:
    ~IRuntimeConfig() override = default;
    STOKER_IDLE(void, ExecutionContextAllocationStrategy, ExecutionContextAllocationStrategy, {})
};

// A text stays valid until the next call.
class IEngineInspector : public stoker::Reporter {
   public:
    virtual char const *getLayerInformation(int32_t index, LayerInformationFormat format) const noexcept = 0;
    virtual char const *getEngineInformation(LayerInformationFormat format) const noexcept = 0;
    STOKER_IDLE(bool, ExecutionContext, IExecutionContext const *, nullptr)
};

class ICudaEngine : public stoker::Reporter {
   public:
    void destroy() noexcept { delete this; }

    // Whatever the strategy, a context allocates the working memory that its shapes need.
    virtual IExecutionContext *createExecutionContext(ExecutionContextAllocationStrategy = {}) noexcept = 0;
    IExecutionContext *createExecutionContext(IRuntimeConfig *) noexcept { return createExecutionContext(); }
    IExecutionContext *createExecutionContextWithoutDeviceMemory() noexcept { return createExecutionContext(); }
    virtual IEngineInspector *createEngineInspector() const noexcept = 0;
    IRuntimeConfig *createRuntimeConfig() noexcept { return new IRuntimeConfig; }
    ISerializationConfig *createSerializationConfig() noexcept { return new ISerializationConfig; }
    virtual IHostMemory *serialize() const noexcept = 0;
    IHostMemory *serializeWithConfig(ISerializationConfig &) const noexcept { return serialize(); }

    // The engine as a whole

    virtual char const *getName() const noexcept = 0;
    virtual int32_t getNbLayers() const noexcept = 0;
    virtual int32_t getNbOptimizationProfiles() const noexcept = 0;
    virtual int32_t getMaxBatchSize() const noexcept = 0;
    virtual bool hasImplicitBatchDimension() const noexcept = 0;
    virtual ProfilingVerbosity getProfilingVerbosity() const noexcept = 0;
    virtual TacticSources getTacticSources() const noexcept = 0;
    virtual size_t getDeviceMemorySizeForProfile(int32_t profile) const noexcept = 0;
    size_t getDeviceMemorySize() const noexcept {
        size_t most = 0;
        for (int32_t profile = 0; profile < getNbOptimizationProfiles(); profile++) {
            size_t bytes = getDeviceMemorySizeForProfile(profile);
            most = bytes > most ? bytes : most;
        }
        return most;
    }
    int64_t getDeviceMemorySizeV2() const noexcept { return static_cast<int64_t>(getDeviceMemorySize()); }
    int64_t getDeviceMemorySizeForProfileV2(int32_t profile) const noexcept {
        return static_cast<int64_t>(getDeviceMemorySizeForProfile(profile));
    }
    size_t getWorkspaceSize() const noexcept { return 0; }
    bool isRefittable() const noexcept { return false; }
    bool isDebugTensor(char const *) const noexcept { return false; }
    int32_t getNbAuxStreams() const noexcept { return 0; }
    EngineCapability getEngineCapability() const noexcept { return EngineCapability::kSTANDARD; }
    HardwareCompatibilityLevel getHardwareCompatibilityLevel() const noexcept { return {}; }
    int64_t getStreamableWeightsSize() const noexcept { return 0; }
    int64_t getMinimumWeightStreamingBudget() const noexcept { return 0; }
    int64_t getWeightStreamingAutomaticBudget() const noexcept { return 0; }
    int64_t getWeightStreamingScratchMemorySize() const noexcept { return 0; }
    STOKER_IDLE(bool, WeightStreamingBudget, int64_t, 0)
    STOKER_IDLE(bool, WeightStreamingBudgetV2, int64_t, 0)

    // By name

    virtual int32_t getNbIOTensors() const noexcept = 0;
    virtual char const *getIOTensorName(int32_t index) const noexcept = 0;
    virtual TensorIOMode getTensorIOMode(char const *name) const noexcept = 0;
    Dims getTensorShape(char const *name) const noexcept { return stoker::converted<stoker::Extent>(named(name).dims); }
    DataType getTensorDataType(char const *name) const noexcept { return named(name).type; }
    bool isShapeInferenceIO(char const *name) const noexcept { return named(name).isShapeInput; }
    TensorLocation getTensorLocation(char const *name) const noexcept {
        return isShapeInferenceIO(name) ? TensorLocation::kHOST : TensorLocation::kDEVICE;
    }
    TensorFormat getTensorFormat(char const *name, int32_t = 0) const noexcept { return named(name).format; }
    char const *getTensorFormatDesc(char const *name, int32_t = 0) const noexcept { return named(name).formatDesc; }
    int32_t getTensorVectorizedDim(char const *name, int32_t = 0) const noexcept { return named(name).vectorizedDim; }
    int32_t getTensorBytesPerComponent(char const *name, int32_t = 0) const noexcept {
        return named(name).bytesPerComponent;
    }
    int32_t getTensorComponentsPerElement(char const *name, int32_t = 0) const noexcept {
        return named(name).componentsPerElement;
    }
    Dims getProfileShape(char const *name, int32_t profile, OptProfileSelector bound) const noexcept {
        return stoker::converted<stoker::Extent>(profileShape(name, profile, bound));
    }
    virtual int32_t const *getProfileTensorValues(char const *name, int32_t profile,
                                                  OptProfileSelector bound) const noexcept = 0;
    virtual int64_t const *getProfileTensorValuesV2(char const *name, int32_t profile,
                                                    OptProfileSelector bound) const noexcept = 0;

    // By index. Each profile has a binding for every tensor.

    int32_t getNbBindings() const noexcept { return getNbIOTensors() * getNbOptimizationProfiles(); }
    virtual int32_t getBindingIndex(char const *name) const noexcept = 0;
    virtual char const *getBindingName(int32_t index) const noexcept = 0;
    virtual stoker::Binding const &stokerBinding(int32_t index) const noexcept = 0;
    bool bindingIsInput(int32_t index) const noexcept { return stokerBinding(index).mode == TensorIOMode::kINPUT; }
    bool isShapeBinding(int32_t index) const noexcept { return stokerBinding(index).isShapeInput; }
    bool isExecutionBinding(int32_t index) const noexcept { return !isShapeBinding(index); }
    Dims getBindingDimensions(int32_t index) const noexcept {
        return stoker::converted<stoker::Extent>(stokerBinding(index).dims);
    }
    DataType getBindingDataType(int32_t index) const noexcept { return stokerBinding(index).type; }
    TensorLocation getLocation(int32_t index) const noexcept { return getTensorLocation(stokerBinding(index).name); }
    TensorFormat getBindingFormat(int32_t index) const noexcept { return stokerBinding(index).format; }
    char const *getBindingFormatDesc(int32_t index) const noexcept { return stokerBinding(index).formatDesc; }
    int32_t getBindingVectorizedDim(int32_t index) const noexcept { return stokerBinding(index).vectorizedDim; }
    int32_t getBindingBytesPerComponent(int32_t index) const noexcept { return stokerBinding(index).bytesPerComponent; }
    int32_t getBindingComponentsPerElement(int32_t index) const noexcept {
        return stokerBinding(index).componentsPerElement;
    }
    Dims getProfileDimensions(int32_t index, int32_t profile, OptProfileSelector bound) const noexcept {
        return getProfileShape(stokerBinding(index).name, profile, bound);
    }
    int32_t const *getProfileShapeValues(int32_t profile, int32_t index, OptProfileSelector bound) const noexcept {
        return getProfileTensorValues(stokerBinding(index).name, profile, bound);
    }

   private:
    virtual stoker::Binding const &named(char const *name) const noexcept = 0;
    virtual Dims64 profileShape(char const *name, int32_t profile, OptProfileSelector bound) const noexcept = 0;
};

// One thread at a time may use it. A run that fails also fills its outputs with NaN, or the integer furthest from zero.
class IExecutionContext : public stoker::Reporter {
   public:
    void destroy() noexcept { delete this; }
    virtual ICudaEngine const &getEngine() const noexcept = 0;
    virtual void setName(char const *name) noexcept = 0;
    virtual char const *getName() const noexcept = 0;

    // Running. Without a GPU, addresses are the host's, and a run has ended when the call returns.

    virtual bool enqueueV3(cudaStream_t stream) noexcept = 0;
    bool enqueueV2(void *const *bindings, cudaStream_t stream, cudaEvent_t *inputConsumed) noexcept {
        return enqueue(1, bindings, stream, inputConsumed);
    }
    bool executeV2(void *const *bindings) noexcept { return execute(1, bindings); }
    // Where the batch is among the shapes, as in any engine from ONNX, `batchSize` has no effect.
    virtual bool enqueue(int32_t batchSize, void *const *bindings, cudaStream_t stream,
                         cudaEvent_t *inputConsumed) noexcept = 0;
    virtual bool execute(int32_t batchSize, void *const *bindings) noexcept = 0;
    // The event is recorded after the whole run.
    bool setInputConsumedEvent(cudaEvent_t event) noexcept { return mInputConsumed = event, true; }
    cudaEvent_t getInputConsumedEvent() const noexcept { return mInputConsumed; }
    void setDebugSync(bool waits) noexcept { mWaits = waits; }
    bool getDebugSync() const noexcept { return mWaits; }

    // By name

    bool setInputShape(char const *name, Dims const &dims) noexcept {
        return setShape(name, stoker::converted<int64_t>(dims));
    }
    Dims getTensorShape(char const *name) const noexcept { return stoker::converted<stoker::Extent>(shape(name)); }
    Dims getTensorStrides(char const *name) const noexcept { return stoker::converted<stoker::Extent>(strides(name)); }
    virtual bool setTensorAddress(char const *name, void *address) noexcept = 0;
    virtual void *getOutputTensorAddress(char const *name) const noexcept = 0;
    bool setOutputTensorAddress(char const *name, void *address) noexcept { return setTensorAddress(name, address); }
    bool setInputTensorAddress(char const *name, void const *address) noexcept {
        return setTensorAddress(name, const_cast<void *>(address));
    }
    void const *getTensorAddress(char const *name) const noexcept { return getOutputTensorAddress(name); }
    // Gives the number of inputs that are still unspecified, or -1 if the shapes do not suit the model.
    virtual int32_t inferShapes(int32_t room, char const **names) noexcept = 0;
    virtual bool allInputDimensionsSpecified() const noexcept = 0;
    virtual bool allInputShapesSpecified() const noexcept = 0;
    // In bytes: exact if the input shapes decide it, and otherwise the most that the profiles allow, or -1.
    virtual int64_t getMaxOutputSize(char const *name) const noexcept = 0;
    virtual bool setOutputAllocator(char const *name, IOutputAllocator *allocator) noexcept = 0;
    virtual IOutputAllocator *getOutputAllocator(char const *name) const noexcept = 0;

    // By index

    bool setBindingDimensions(int32_t index, Dims dims) noexcept { return setInputShape(nameOf(index), dims); }
    Dims getBindingDimensions(int32_t index) const noexcept { return getTensorShape(nameOf(index)); }
    Dims getStrides(int32_t index) const noexcept { return getTensorStrides(nameOf(index)); }
    virtual bool setInputShapeBinding(int32_t index, int32_t const *values) noexcept = 0;
    virtual bool getShapeBinding(int32_t index, int32_t *values) const noexcept = 0;

    // Optimization profiles

    virtual bool setOptimizationProfile(int32_t profile) noexcept = 0;
    bool setOptimizationProfileAsync(int32_t profile, cudaStream_t) noexcept { return setOptimizationProfile(profile); }
    virtual int32_t getOptimizationProfile() const noexcept = 0;

    // Profiling. With a profiler, a run waits for each layer.

    virtual void setProfiler(IProfiler *profiler) noexcept = 0;
    virtual IProfiler *getProfiler() const noexcept = 0;
    virtual bool reportToProfiler() const noexcept = 0;
    void setEnqueueEmitsProfile(bool emits) noexcept { mEmitsProfile = emits; }
    bool getEnqueueEmitsProfile() const noexcept { return mEmitsProfile; }

    // Settings that change no result

    virtual size_t updateDeviceMemorySizeForShapes() noexcept = 0;
    void setDeviceMemory(void *) noexcept {}
    void setDeviceMemoryV2(void *, int64_t) noexcept {}
    void setAuxStreams(cudaStream_t *, int32_t) noexcept {}
    bool setTensorDebugState(char const *, bool) noexcept { return false; }
    bool getDebugState(char const *) const noexcept { return false; }
    bool setAllTensorsDebugState(bool) noexcept { return true; }
    STOKER_IDLE(bool, UnfusedTensorsDebugState, bool, false)
    STOKER_IDLE(bool, DebugListener, IDebugListener *, nullptr)
    STOKER_IDLE(bool, TemporaryStorageAllocator, IGpuAllocator *, nullptr)
    STOKER_IDLE(void, PersistentCacheLimit, size_t, 0)
    STOKER_IDLE(bool, NvtxVerbosity, ProfilingVerbosity, {})

   protected:
    cudaEvent_t mInputConsumed = nullptr;
    bool mWaits = false, mEmitsProfile = true;

   private:
    char const *nameOf(int32_t index) const noexcept { return getEngine().stokerBinding(index).name; }
    virtual bool setShape(char const *name, Dims64 const &dims) noexcept = 0;
    virtual Dims64 shape(char const *name) const noexcept = 0;
    virtual Dims64 strides(char const *name) const noexcept = 0;
};

class IRuntime : public stoker::Reporter {
   public:
    void destroy() noexcept { delete this; }
    // The engine uses the calling thread's current device. The bytes may be freed afterwards.
    virtual ICudaEngine *deserializeCudaEngine(void const *data, size_t bytes, IPluginFactory * = nullptr) noexcept = 0;
    virtual ICudaEngine *deserializeCudaEngine(IStreamReader &reader) noexcept = 0;
    virtual ICudaEngine *deserializeCudaEngine(IStreamReaderV2 &reader) noexcept = 0;
    IPluginRegistry &getPluginRegistry() noexcept { return *::getPluginRegistry(); }
    int32_t getNbDLACores() const noexcept { return 0; }
    IRuntime *loadRuntime(char const *) noexcept { return nullptr; }
    STOKER_IDLE(void, DLACore, int32_t, 0)
    STOKER_IDLE(void, GpuAllocator, IGpuAllocator *, nullptr)
    STOKER_IDLE(bool, MaxThreads, int32_t, 1)
    STOKER_IDLE(void, TemporaryDirectory, char const *, nullptr)
    STOKER_IDLE(void, TempfileControlFlags, TempfileControlFlags, 3)
    STOKER_IDLE(void, EngineHostCodeAllowed, bool, false)
};

// Refitting is offered in Python only.
class IRefitter : public stoker::Reporter {
   public:
    void destroy() noexcept { delete this; }
};

} // namespace nvinfer1

extern "C" TENSORRTAPI nvinfer1::IRuntime *stokerCreateRuntime(nvinfer1::ILogger &, stoker::Caller) noexcept;

namespace nvinfer1 {

static inline IRuntime *createInferRuntime(ILogger &logger) noexcept {
    return stokerCreateRuntime(logger, stoker::kCaller);
}

inline IRefitter *createInferRefitter(ICudaEngine &, ILogger &logger) noexcept {
    logger.log(ILogger::Severity::kERROR,
               "createInferRefitter: Stoker refits from Python only. Build the engine again.");
    return nullptr;
}

} // namespace nvinfer1
