// Checks, and buffers. These programs run against the real CUDA runtime, and against the stand-in.
#pragma once

#include <NvInferPlugin.h>
#include <NvOnnxParser.h>
#include <cuda_runtime_api.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <string>
#include <vector>

using namespace nvinfer1;
using Floats = std::vector<float>;
template <typename T>
using Owned = std::unique_ptr<T>;

struct Log : ILogger {
    void log(Severity severity, char const *message) noexcept override {
        if (severity <= Severity::kERROR) errors += message + std::string("\n");
    }
    // Whether the errors since the last call hold this text.
    bool said(char const *text) {
        bool isThere = errors.find(text) != std::string::npos;
        if (isThere) errors.clear();
        return isThere;
    }
    std::string errors;
} logger;

#define CHECK(condition)  \
    ((condition) ? void() \
                 : (fprintf(stderr, "%s:%d: %s\n%s", __FILE__, __LINE__, #condition, logger.errors.c_str()), abort()))

inline bool same(Dims const &dims, std::vector<int64_t> const &sizes) {
    return dims.nbDims >= 0 && std::vector<int64_t>(dims.d, dims.d + dims.nbDims) == sizes;
}

inline bool near(Floats const &found, Floats const &expected, float tolerance = 1e-5F) {
    for (size_t at = 0; at < expected.size(); at++)
        if (!(std::fabs(found.at(at) - expected[at]) <= tolerance))
            return fprintf(stderr, "[%zu] is %g, not %g\n", at, found[at], expected[at]), false;
    return true;
}

template <typename T = float>
struct Buffer {
    explicit Buffer(std::vector<T> const &values) : count(values.size()) {
        CHECK(!cudaMalloc(&address, count * sizeof(T)));
        CHECK(!cudaMemcpy(address, values.data(), count * sizeof(T), cudaMemcpyHostToDevice) &&
              !cudaDeviceSynchronize());
    }
    Buffer(Buffer const &) = delete;
    ~Buffer() { cudaFree(address); }
    std::vector<T> read() const {
        std::vector<T> values(count);
        CHECK(!cudaDeviceSynchronize() &&
              !cudaMemcpy(values.data(), address, count * sizeof(T), cudaMemcpyDeviceToHost));
        return values;
    }
    size_t count;
    void *address = nullptr;
};

inline Weights weightsOf(Floats const &values) {
    return {DataType::kFLOAT, values.data(), static_cast<int64_t>(values.size())};
}

struct Bench {
    explicit Bench(IBuilder &builder_, uint32_t flags = 1U << int(NetworkDefinitionCreationFlag::kEXPLICIT_BATCH))
        : builder(builder_), network(builder.createNetworkV2(flags)), config(builder.createBuilderConfig()) {
        config->setBuilderOptimizationLevel(0);
    }

    void output(ITensor *tensor, char const *name = "y") { tensor->setName(name), network->markOutput(*tensor); }

    void addProfile(Dims least, Dims most, char const *name = "x") {
        IOptimizationProfile *profile = builder.createOptimizationProfile();
        profile->setDimensions(name, OptProfileSelector::kMAX, most);
        profile->setDimensions(name, OptProfileSelector::kMIN, least);
        profile->setDimensions(name, OptProfileSelector::kOPT, most);
        CHECK(config->addOptimizationProfile(profile) >= 0);
    }

    // Through a plan's bytes.
    IExecutionContext &build() {
        plan.reset(builder.buildSerializedNetwork(*network, *config));
        CHECK(plan);
        engine.reset(Owned<IRuntime>(createInferRuntime(logger))->deserializeCudaEngine(plan->data(), plan->size()));
        CHECK(engine);
        context.reset(engine->createExecutionContext());
        CHECK(context && logger.errors.empty());
        return *context;
    }

    Floats run(Floats const &input, size_t count, int rows = 1) {
        Buffer<> x(input), y(Floats(count, 0));
        void *bindings[] = {x.address, y.address};
        CHECK(context->execute(rows, bindings));
        return y.read();
    }

    IBuilder &builder;
    Owned<INetworkDefinition> network;
    Owned<IBuilderConfig> config;
    Owned<IHostMemory> plan;
    Owned<ICudaEngine> engine;
    Owned<IExecutionContext> context;
};

#define RUN(test, ...) (test(__VA_ARGS__), CHECK(logger.errors.empty()), puts(#test), fflush(stdout))
