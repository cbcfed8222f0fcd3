// What the two frame loops share: options, a logger, a pretend camera, and a tally of what happened.
#pragma once

#if __has_include(<cuda_runtime_api.h>)
#include <cuda_runtime_api.h>
#else
#include <host_cuda/cuda_runtime_api.h> // Stoker's stand-in, for a machine with no CUDA.
#endif

#include <NvInfer.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <string>
#include <vector>

inline void require(bool holds, char const *what) {
    if (holds) return;
    fprintf(stderr, "cannot %s\n", what);
    exit(1);
}

struct Options {
    Options(int count, char **words) {
        bool isValid = count % 2 == 0;
        for (int at = 2; isValid && at < count; at += 2) {
            long *option = !strcmp(words[at], "--frames")        ? &frames
                           : !strcmp(words[at], "--fault-every") ? &faultEvery
                                                                 : nullptr;
            if ((isValid = option != nullptr)) *option = atol(words[at + 1]);
        }
        if (isValid) {
            path = words[1];
            return;
        }
        fprintf(stderr, "usage: %s MODEL.onnx|MODEL.engine [--frames N] [--fault-every N]\n", words[0]);
        exit(2);
    }

    bool isOnnx() const { return path.size() > 5 && path.substr(path.size() - 5) == ".onnx"; }
    bool dropsFrame(long frame) const { return faultEvery > 0 && frame % faultEvery == faultEvery - 1; }

    std::string path;
    long frames = 100, faultEvery = 0;
};

class Logger : public nvinfer1::ILogger {
    void log(Severity severity, char const *message) noexcept override {
        if (severity <= Severity::kWARNING && mLast != message) fprintf(stderr, "%s\n", (mLast = message).c_str());
    }
    std::string mLast;
};

inline std::vector<char> readFile(std::string const &path) {
    std::ifstream file(path, std::ios::binary | std::ios::ate);
    require(file.good(), "read the file");
    std::vector<char> bytes(static_cast<size_t>(file.tellg()));
    file.seekg(0).read(bytes.data(), static_cast<std::streamsize>(bytes.size()));
    return bytes;
}

inline size_t volume(nvinfer1::Dims const &dims) {
    size_t count = 1;
    for (int axis = 0; axis < dims.nbDims; axis++) count *= static_cast<size_t>(dims.d[axis]);
    return count;
}

inline size_t bytesOf(nvinfer1::DataType type) {
    using T = nvinfer1::DataType;
    return type == T::kINT64 ? 8 : type == T::kFLOAT || type == T::kINT32 ? 4 : type == T::kHALF ? 2 : 1;
}

// A detector's boxes are taken to be its first float output with at least four numbers to a row.
inline bool holdsBoxes(nvinfer1::DataType type, nvinfer1::Dims const &dims) {
    return type == nvinfer1::DataType::kFLOAT && dims.nbDims >= 2 && dims.d[dims.nbDims - 1] >= 4;
}

// A dark picture with a bright square, which moves on over a grid of 4 x 4 cells with each frame.
inline void drawFrame(long frame, nvinfer1::Dims const &dims, std::vector<float> &pixels) {
    long height = dims.d[dims.nbDims - 2], width = dims.d[dims.nbDims - 1];
    long top = frame / 4 % 4 * (height / 4), left = frame % 4 * (width / 4);
    pixels.assign(volume(dims), 0.0F);
    for (long plane = 0; plane < static_cast<long>(pixels.size()) / width; plane += height)
        for (long y = top; y < top + height / 4; y++) std::fill_n(&pixels[(plane + y) * width + left], width / 4, 1.0F);
}

class Tally {
   public:
    explicit Tally(Options const &options) : mFrames(options.frames) {}

    // Like many programs, the loops read the boxes even after a run has failed.
    void note(long frame, bool hasRun, std::vector<float> const &boxes) {
        bool hasBox = boxes.size() >= 4 && boxes[0] == boxes[0];
        mFailed += !hasRun, mStale += !hasRun && hasBox;
        if (frame == mFrames / 10) mWarmKibibytes = residentKibibytes();
        if (frame >= 16 && frame < mFrames - 16) return;
        if (hasBox)
            printf("frame %ld: %g %g %g %g\n", frame, boxes[0], boxes[1], boxes[2], boxes[3]);
        else
            printf("frame %ld: no box\n", frame);
    }

    int finish() const {
        printf("%ld frames, %ld failed, %ld with an earlier frame's boxes, memory grew by %ld KiB\n", mFrames, mFailed,
               mStale, residentKibibytes() - mWarmKibibytes);
        return mStale != 0;
    }

   private:
    static long residentKibibytes() {
        long size = 0, resident = 0;
        std::ifstream("/proc/self/statm") >> size >> resident;
        return resident * sysconf(_SC_PAGESIZE) / 1024;
    }

    long mFrames, mFailed = 0, mStale = 0, mWarmKibibytes = 0;
};
