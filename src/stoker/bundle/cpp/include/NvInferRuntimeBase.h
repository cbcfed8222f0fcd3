// Stoker's headers for programs written against TensorRT: shapes, weights, and the classes that a program implements.
//
// One library serves every release. It speaks Dims64, and inline functions convert from and to the program's Dims.
// What a program overrides is not noexcept, so that release 7's overrides compile beside those of later ones.
#pragma once

#include <cstddef>
#include <cstdint>

#include "NvInferVersion.h"
#include "StokerEnums.h"

#if __has_include(<cuda_runtime_api.h>) && !defined(STOKER_HOST_CUDA) && !defined(STOKER_LIBRARY)
#include <cuda_runtime_api.h>
#endif
typedef struct CUstream_st *cudaStream_t;
typedef struct CUevent_st *cudaEvent_t;
struct cublasContext;
struct cudnnContext;

#define TENSORRTAPI __attribute__((visibility("default")))
#define TRT_DEPRECATED
#define TRT_DEPRECATED_API
#define TRT_DEPRECATED_ENUM
#define TRT_DEPRECATED_BECAUSE(reason)
#define TRT_NODISCARD
#define TRTNOEXCEPT
#define _TENSORRT_FINAL final
#define _TENSORRT_OVERRIDE override

namespace stoker {

#if NV_TENSORRT_MAJOR < 10
using Extent = int32_t;
#else
using Extent = int64_t;
#endif

// What the library must know of how the program was compiled.
struct Caller {
    int32_t major, minor, patch;
    bool isHostOnly;
};

#ifdef STOKER_HOST_CUDA
constexpr Caller kCaller{NV_TENSORRT_MAJOR, NV_TENSORRT_MINOR, NV_TENSORRT_PATCH, true};
#else
constexpr Caller kCaller{NV_TENSORRT_MAJOR, NV_TENSORRT_MINOR, NV_TENSORRT_PATCH, false};
#endif

} // namespace stoker

namespace nvinfer1 {

using char_t = char;
using AsciiChar = char;
using InterfaceKind = char const *;
using AllocatorFlags = uint32_t;
using BuilderFlags = uint32_t;
using NetworkDefinitionCreationFlags = uint32_t;
using QuantizationFlags = uint32_t;
using SerializationFlags = uint32_t;
using TacticSources = uint32_t;
using TempfileControlFlags = uint32_t;
using TensorFormats = uint32_t;
using PluginFormat = TensorFormat;

template <typename Size>
struct BasicDims {
    static constexpr int32_t MAX_DIMS = 8;
    int32_t nbDims;
    Size d[MAX_DIMS];
};
#if __cplusplus < 201703L
template <typename Size>
constexpr int32_t BasicDims<Size>::MAX_DIMS;
#endif

using Dims32 = BasicDims<int32_t>;
using Dims64 = BasicDims<int64_t>;
using Dims = BasicDims<stoker::Extent>;

struct Permutation {
    int32_t order[Dims::MAX_DIMS];
};

// The values are not copied, and must stay in place until the engine is built.
class Weights {
   public:
    DataType type;
    void const *values;
    int64_t count;
};

class InterfaceInfo {
   public:
    InterfaceKind kind;
    int32_t major;
    int32_t minor;
};

class IVersionedInterface {
   public:
    virtual ~IVersionedInterface() = default;
    virtual APILanguage getAPILanguage() const { return APILanguage::kCPP; }
    virtual InterfaceInfo getInterfaceInfo() const = 0;
};

#define STOKER_INTERFACE(kind) \
    nvinfer1::InterfaceInfo getInterfaceInfo() const override { return {kind, 1, 0}; }

class INoCopy {
   public:
    INoCopy(INoCopy const &) = delete;
    INoCopy &operator=(INoCopy const &) = delete;

   protected:
    INoCopy() = default;
    virtual ~INoCopy() = default;
};

class ILogger {
   public:
    enum class Severity : int32_t { kINTERNAL_ERROR, kERROR, kWARNING, kINFO, kVERBOSE };
    virtual ~ILogger() = default;
    virtual void log(Severity severity, char const *message) = 0;
};

template <>
constexpr int32_t EnumMax<ILogger::Severity>() noexcept {
    return 5;
}

class ILoggerFinder {
   public:
    virtual ~ILoggerFinder() = default;
    virtual ILogger *findLogger() = 0;
};

class IErrorRecorder : public IVersionedInterface {
   public:
    using ErrorDesc = char const *;
    using RefCount = int32_t;
    static constexpr size_t kMAX_DESC_LENGTH = 127;
    STOKER_INTERFACE("IErrorRecorder")
    virtual int32_t getNbErrors() const = 0;
    virtual ErrorCode getErrorCode(int32_t index) const = 0;
    virtual ErrorDesc getErrorDesc(int32_t index) const = 0;
    virtual bool hasOverflowed() const = 0;
    virtual void clear() = 0;
    virtual bool reportError(ErrorCode code, ErrorDesc description) = 0;
    virtual RefCount incRefCount() = 0;
    virtual RefCount decRefCount() = 0;
};

// Engines allocate their own memory. Only plugins are handed one of these.
class IGpuAllocator : public IVersionedInterface {
   public:
    STOKER_INTERFACE("IGpuAllocator")
    virtual void *allocate(uint64_t size, uint64_t alignment, AllocatorFlags flags) = 0;
    virtual void *reallocate(void *, uint64_t, uint64_t) { return nullptr; }
    virtual void free(void *) {}
    virtual bool deallocate(void *memory) { return this->free(memory), true; }
    virtual void *allocateAsync(uint64_t size, uint64_t alignment, AllocatorFlags flags, cudaStream_t) {
        return allocate(size, alignment, flags);
    }
    virtual bool deallocateAsync(void *memory, cudaStream_t) { return deallocate(memory); }
};

class IGpuAsyncAllocator : public IGpuAllocator {
   public:
    void *allocateAsync(uint64_t size, uint64_t alignment, AllocatorFlags flags, cudaStream_t stream) override = 0;
    bool deallocateAsync(void *memory, cudaStream_t stream) override = 0;
    void *allocate(uint64_t size, uint64_t alignment, AllocatorFlags flags) override {
        return allocateAsync(size, alignment, flags, nullptr);
    }
    bool deallocate(void *memory) override { return deallocateAsync(memory, nullptr); }
};

class IStreamReader : public IVersionedInterface {
   public:
    STOKER_INTERFACE("IStreamReader")
    virtual int64_t read(void *destination, int64_t bytes) = 0;
};

class IStreamReaderV2 : public IVersionedInterface {
   public:
    STOKER_INTERFACE("IStreamReaderV2")
    virtual int64_t read(void *destination, int64_t bytes, cudaStream_t stream) = 0;
    virtual bool seek(int64_t offset, SeekPosition from) = 0;
};

class IStreamWriter : public IVersionedInterface {
   public:
    STOKER_INTERFACE("IStreamWriter")
    virtual int64_t write(void const *data, int64_t bytes) = 0;
};

class IProfiler {
   public:
    virtual ~IProfiler() = default;
    virtual void reportLayerTime(char const *layerName, float milliseconds) = 0;
};

class IHostMemory : public INoCopy {
   public:
    ~IHostMemory() override = default;
    virtual void *data() const = 0;
    virtual size_t size() const = 0;
    virtual DataType type() const { return DataType::kINT8; }
    virtual void destroy() { delete this; }
};

} // namespace nvinfer1

namespace stoker {

// A size that 32 bits cannot hold stops at the greatest that they can.
template <typename To, typename From>
nvinfer1::BasicDims<To> converted(nvinfer1::BasicDims<From> const &dims) noexcept {
    nvinfer1::BasicDims<To> result{dims.nbDims, {}};
    for (int32_t axis = 0; axis < dims.nbDims && axis < dims.MAX_DIMS; axis++)
        result.d[axis] =
            static_cast<To>(sizeof(To) < sizeof(From) && dims.d[axis] > INT32_MAX ? INT32_MAX : dims.d[axis]);
    return result;
}

// An object that explains its failures to a logger, and perhaps to an error recorder.
class Reporter : public nvinfer1::INoCopy {
   public:
    ~Reporter() override { setErrorRecorder(nullptr); }
    nvinfer1::ILogger *getLogger() const noexcept { return mLogger; }
    nvinfer1::IErrorRecorder *getErrorRecorder() const noexcept { return mRecorder; }
    void setErrorRecorder(nvinfer1::IErrorRecorder *recorder) noexcept {
        if (recorder) recorder->incRefCount();
        if (mRecorder) mRecorder->decRefCount();
        mRecorder = recorder;
    }

   protected:
    void reportAs(Reporter const &other) noexcept {
        mLogger = other.mLogger;
        setErrorRecorder(other.mRecorder);
    }

    nvinfer1::ILogger *mLogger = nullptr;
    nvinfer1::IErrorRecorder *mRecorder = nullptr;
};

} // namespace stoker

// The logger that was last given to a runtime or a builder.
extern "C" TENSORRTAPI nvinfer1::ILogger *getLogger() noexcept;

static inline int32_t getInferLibVersion() noexcept { return NV_TENSORRT_VERSION; }
static inline int32_t getInferLibMajorVersion() noexcept { return NV_TENSORRT_MAJOR; }
static inline int32_t getInferLibMinorVersion() noexcept { return NV_TENSORRT_MINOR; }
static inline int32_t getInferLibPatchVersion() noexcept { return NV_TENSORRT_PATCH; }
static inline int32_t getInferLibBuildVersion() noexcept { return NV_TENSORRT_BUILD; }
