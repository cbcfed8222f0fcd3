// A stand-in for the CUDA runtime, for a machine that has no GPU: device memory is host memory, and every call has
// ended when it returns. It launches no kernels. A program compiled with it builds and runs its engines on the CPU.
#pragma once

#include <chrono>
#include <cstdlib>
#include <cstring>

#define STOKER_HOST_CUDA 1
#define CUDART_VERSION 12000
#define CUDART_CB

enum cudaError {
    cudaSuccess = 0,
    cudaErrorInvalidValue = 1,
    cudaErrorMemoryAllocation = 2,
    cudaErrorInvalidDevice = 101
};
typedef cudaError cudaError_t;
enum cudaMemcpyKind {
    cudaMemcpyHostToHost,
    cudaMemcpyHostToDevice,
    cudaMemcpyDeviceToHost,
    cudaMemcpyDeviceToDevice,
    cudaMemcpyDefault
};
enum cudaDeviceAttr { cudaDevAttrComputeCapabilityMajor = 75, cudaDevAttrComputeCapabilityMinor = 76 };
enum : unsigned {
    cudaStreamDefault = 0,
    cudaStreamNonBlocking = 1,
    cudaEventDefault = 0,
    cudaEventBlockingSync = 1,
    cudaEventDisableTiming = 2,
    cudaHostAllocDefault = 0,
    cudaHostAllocPortable = 1,
    cudaHostAllocMapped = 2,
    cudaMemAttachGlobal = 1,
    cudaMemAttachHost = 2
};

struct CUevent_st {
    std::chrono::steady_clock::time_point time;
};
typedef struct CUstream_st *cudaStream_t;
typedef CUevent_st *cudaEvent_t;
#define cudaStreamLegacy (cudaStream_t{})
#define cudaStreamPerThread (cudaStream_t{})

struct cudaDeviceProp {
    char name[256];
    size_t totalGlobalMem;
    int major, minor, multiProcessorCount;
};

inline char const *cudaGetErrorString(cudaError_t error) {
    return !error ? "no error" : error == cudaErrorMemoryAllocation ? "out of memory" : "invalid argument";
}
inline char const *cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline cudaError_t cudaPeekAtLastError() { return cudaSuccess; }

inline cudaError_t cudaGetDeviceCount(int *count) { return *count = 1, cudaSuccess; }
inline cudaError_t cudaGetDevice(int *device) { return *device = 0, cudaSuccess; }
inline cudaError_t cudaSetDevice(int device) { return device ? cudaErrorInvalidDevice : cudaSuccess; }
inline cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr, int) { return *value = 0, cudaSuccess; }
inline cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int device) {
    cudaDeviceProp const host{"CPU", 0, 0, 0, 1};
    *properties = host;
    return cudaSetDevice(device);
}
inline cudaError_t cudaDeviceSynchronize() { return cudaSuccess; }
inline cudaError_t cudaDeviceReset() { return cudaSuccess; }

template <typename T>
cudaError_t cudaMalloc(T **address, size_t bytes) {
    void *memory = nullptr;
    int failed = posix_memalign(&memory, 256, bytes);
    *address = static_cast<T *>(memory);
    return failed ? cudaErrorMemoryAllocation : cudaSuccess;
}
template <typename T>
cudaError_t cudaMallocAsync(T **address, size_t bytes, cudaStream_t) {
    return cudaMalloc(address, bytes);
}
template <typename T>
cudaError_t cudaMallocHost(T **address, size_t bytes, unsigned = 0) {
    return cudaMalloc(address, bytes);
}
template <typename T>
cudaError_t cudaMallocManaged(T **address, size_t bytes, unsigned = 0) {
    return cudaMalloc(address, bytes);
}
template <typename T>
cudaError_t cudaHostAlloc(T **address, size_t bytes, unsigned) {
    return cudaMalloc(address, bytes);
}
template <typename T>
cudaError_t cudaHostGetDevicePointer(T **address, void *host, unsigned) {
    return *address = static_cast<T *>(host), cudaSuccess;
}
inline cudaError_t cudaFree(void *address) { return std::free(address), cudaSuccess; }
inline cudaError_t cudaFreeAsync(void *address, cudaStream_t) { return cudaFree(address); }
inline cudaError_t cudaFreeHost(void *address) { return cudaFree(address); }

inline cudaError_t cudaMemcpy(void *destination, void const *source, size_t bytes, cudaMemcpyKind) {
    if (bytes) std::memmove(destination, source, bytes);
    return cudaSuccess;
}
inline cudaError_t cudaMemcpyAsync(void *destination, void const *source, size_t bytes, cudaMemcpyKind kind,
                                   cudaStream_t = nullptr) {
    return cudaMemcpy(destination, source, bytes, kind);
}
inline cudaError_t cudaMemset(void *address, int value, size_t bytes) {
    if (bytes) std::memset(address, value, bytes);
    return cudaSuccess;
}
inline cudaError_t cudaMemsetAsync(void *address, int value, size_t bytes, cudaStream_t = nullptr) {
    return cudaMemset(address, value, bytes);
}

inline cudaError_t cudaStreamCreate(cudaStream_t *stream) { return *stream = nullptr, cudaSuccess; }
inline cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned) { return cudaStreamCreate(stream); }
inline cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaSuccess; }
inline cudaError_t cudaStreamQuery(cudaStream_t) { return cudaSuccess; }
inline cudaError_t cudaStreamWaitEvent(cudaStream_t, cudaEvent_t, unsigned = 0) { return cudaSuccess; }
inline cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }

inline cudaError_t cudaEventCreate(cudaEvent_t *event, unsigned = 0) { return *event = new CUevent_st, cudaSuccess; }
inline cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned) { return cudaEventCreate(event); }
inline cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t = nullptr) {
    return event->time = std::chrono::steady_clock::now(), cudaSuccess;
}
inline cudaError_t cudaEventSynchronize(cudaEvent_t) { return cudaSuccess; }
inline cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
    return *milliseconds = std::chrono::duration<float, std::milli>(end->time - start->time).count(), cudaSuccess;
}
inline cudaError_t cudaEventDestroy(cudaEvent_t event) { return delete event, cudaSuccess; }
