// Plugins of each generation. Each computes `factor * x`, by a kernel under nvcc and by a loop otherwise.
#pragma once

#include "harness.h"

#ifdef __CUDACC__
__global__ void scaleKernel(float const *x, float *y, float factor) { y[threadIdx.x] = factor * x[threadIdx.x]; }
#endif

inline int scale(void const *x, void *y, int64_t count, float factor, cudaStream_t stream) {
#ifdef __CUDACC__
    scaleKernel<<<1, count, 0, stream>>>(static_cast<float const *>(x), static_cast<float *>(y), factor);
#else
    for (int64_t at = 0; at < count && !stream; at++)
        static_cast<float *>(y)[at] = factor * static_cast<float const *>(x)[at];
#endif
    return 0;
}

inline int64_t countOf(Dims const &dims) {
    int64_t count = 1;
    for (int axis = 0; axis < dims.nbDims; axis++) count *= dims.d[axis];
    return count;
}

int livePlugins = 0, pluginStatus = 0;

struct State {
    float factor;
    int64_t count; // Known only once the plugin is configured.
};

template <typename Base, typename Self>
struct V2 : Base {
    explicit V2(State state_) : state(state_) { livePlugins++; }
    ~V2() override { livePlugins--; }
    char const *getPluginType() const noexcept override { return Self::name(); }
    char const *getPluginVersion() const noexcept override { return "1"; }
    int32_t getNbOutputs() const noexcept override { return 1; }
    DataType getOutputDataType(int32_t, DataType const *types, int32_t) const noexcept override { return types[0]; }
    int32_t initialize() noexcept override { return 0; }
    void terminate() noexcept override {}
    size_t getSerializationSize() const noexcept override { return sizeof state; }
    void serialize(void *buffer) const noexcept override { memcpy(buffer, &state, sizeof state); }
    void destroy() noexcept override { delete this; }
    Base *clone() const noexcept override { return new Self(state); }
    void setPluginNamespace(char const *) noexcept override {}
    char const *getPluginNamespace() const noexcept override { return ""; }
    State state;
};

struct Fixed : V2<IPluginV2IOExt, Fixed> {
    using V2::V2;
    static char const *name() { return "Fixed"; }
    Dims getOutputDimensions(int32_t, Dims const *inputs, int32_t) noexcept override {
        return {1, {int32_t(countOf(inputs[0]))}};
    }
    bool supportsFormatCombination(int32_t at, PluginTensorDesc const *all, int32_t, int32_t) const noexcept override {
        return all[at].type == DataType::kFLOAT && all[at].format == TensorFormat::kLINEAR;
    }
    void configurePlugin(PluginTensorDesc const *in, int32_t, PluginTensorDesc const *, int32_t) noexcept override {
        state.count = countOf(in[0].dims);
    }
    size_t getWorkspaceSize(int32_t) const noexcept override { return 0; }
    int32_t enqueue(int32_t rows, void const *const *x, PluginOutputs y, void *,
                    cudaStream_t stream) noexcept override {
        return scale(x[0], y[0], rows * state.count, state.factor, stream);
    }
};

// Its output has the input twice over, and the second copy goes through the workspace.
struct Twice : V2<IPluginV2DynamicExt, Twice> {
    using V2::V2;
    static char const *name() { return "Twice"; }
    DimsExprs getOutputDimensions(int32_t, DimsExprs const *inputs, int32_t, IExprBuilder &builder) noexcept override {
        DimsExprs shape = inputs[0];
        shape.d[0] = builder.operation(DimensionOperation::kPROD, *shape.d[0], *builder.constant(2));
        return shape;
    }
    bool supportsFormatCombination(int32_t at, PluginTensorDesc const *all, int32_t, int32_t) noexcept override {
        return all[at].type == DataType::kFLOAT;
    }
    void configurePlugin(DynamicPluginTensorDesc const *in, int32_t, DynamicPluginTensorDesc const *,
                         int32_t) noexcept override {
        state.count = countOf(in[0].max);
    }
    size_t getWorkspaceSize(PluginTensorDesc const *in, int32_t, PluginTensorDesc const *,
                            int32_t) const noexcept override {
        return 4 * countOf(in[0].dims);
    }
    int32_t enqueue(PluginTensorDesc const *in, PluginTensorDesc const *out, void const *const *x, void *const *y,
                    void *workspace, cudaStream_t stream) noexcept override {
        CHECK(state.count == countOf(in[0].dims) && countOf(out[0].dims) == 2 * state.count);
        scale(x[0], y[0], state.count, state.factor, stream), scale(x[0], workspace, state.count, state.factor, stream);
        return scale(workspace, static_cast<float *>(y[0]) + state.count, state.count, 1, stream) + pluginStatus;
    }
};

PluginField const kFactor("factor", nullptr, PluginFieldType::kFLOAT32, 1);
PluginFieldCollection const kFields{1, &kFactor};

inline float factorIn(PluginFieldCollection const *fields) {
    CHECK(fields->nbFields == 1 && fields->fields[0].length == 1 &&
          fields->fields[0].type == PluginFieldType::kFLOAT32);
    return *static_cast<float const *>(fields->fields[0].data);
}

template <typename Plugin>
struct Creator : IPluginCreator {
    char const *getPluginName() const noexcept override { return Plugin::name(); }
    char const *getPluginVersion() const noexcept override { return "1"; }
    PluginFieldCollection const *getFieldNames() noexcept override { return &kFields; }
    IPluginV2 *createPlugin(char const *, PluginFieldCollection const *fields) noexcept override {
        return new Plugin({factorIn(fields), 0});
    }
    IPluginV2 *deserializePlugin(char const *, void const *data, size_t size) noexcept override {
        return size == sizeof(State) ? new Plugin(*static_cast<State const *>(data)) : nullptr;
    }
    void setPluginNamespace(char const *) noexcept override {}
    char const *getPluginNamespace() const noexcept override { return ""; }
};

using FixedCreator = Creator<Fixed>;
using TwiceCreator = Creator<Twice>;
REGISTER_TENSORRT_PLUGIN(FixedCreator);
REGISTER_TENSORRT_PLUGIN(TwiceCreator);

struct Third : IPluginV3, IPluginV3OneCore, IPluginV3OneBuild, IPluginV3OneRuntime {
    Third(float factor_, bool builds_) : factor(factor_), builds(builds_) { livePlugins++; }
    ~Third() override { livePlugins--; }
    IPluginCapability *getCapabilityInterface(PluginCapabilityType type) noexcept override {
        if (type == PluginCapabilityType::kBUILD) return builds ? static_cast<IPluginV3OneBuild *>(this) : nullptr;
        if (type == PluginCapabilityType::kCORE) return static_cast<IPluginV3OneCore *>(this);
        return static_cast<IPluginV3OneRuntime *>(this);
    }
    IPluginV3 *clone() noexcept override { return new Third(factor, builds); }
    char const *getPluginName() const noexcept override { return "Third"; }
    char const *getPluginVersion() const noexcept override { return "1"; }
    char const *getPluginNamespace() const noexcept override { return ""; }
    int32_t getNbOutputs() const noexcept override { return 1; }
    int32_t getOutputDataTypes(DataType *out, int32_t, DataType const *in, int32_t) const noexcept override {
        return *out = *in, 0;
    }
    int32_t getOutputShapes(DimsExprs const *in, int32_t, DimsExprs const *, int32_t, DimsExprs *out, int32_t,
                            IExprBuilder &) noexcept override {
        return *out = *in, 0;
    }
    bool supportsFormatCombination(int32_t, DynamicPluginTensorDesc const *, int32_t, int32_t) noexcept override {
        return true;
    }
    int32_t configurePlugin(DynamicPluginTensorDesc const *, int32_t, DynamicPluginTensorDesc const *,
                            int32_t) noexcept override {
        return 0;
    }
    size_t getWorkspaceSize(DynamicPluginTensorDesc const *in, int32_t, DynamicPluginTensorDesc const *,
                            int32_t) const noexcept override {
        return 4 * countOf(in[0].max);
    }
    int32_t getNbTactics() noexcept override { return 1; }
    int32_t getValidTactics(int32_t *tactics, int32_t) noexcept override { return *tactics = 7, 0; }
    int32_t setTactic(int32_t tactic_) noexcept override { return tactic = tactic_, 0; }
    int32_t onShapeChange(PluginTensorDesc const *in, int32_t, PluginTensorDesc const *, int32_t) noexcept override {
        return count = countOf(in[0].dims), 0;
    }
    int32_t enqueue(PluginTensorDesc const *, PluginTensorDesc const *, void const *const *x, void *const *y,
                    void *workspace, cudaStream_t stream) noexcept override {
        return scale(x[0], workspace, count, factor, stream) + scale(workspace, y[0], count, 1, stream) + (tactic != 7);
    }
    IPluginV3 *attachToContext(IPluginResourceContext *) noexcept override { return clone(); }
    PluginFieldCollection const *getFieldsToSerialize() noexcept override { return &fields; }

    float factor;
    bool builds;
    int32_t tactic = 0;
    int64_t count = 0;
    PluginField field{"factor", &factor, PluginFieldType::kFLOAT32, 1};
    PluginFieldCollection fields{1, &field};
};

struct ThirdCreator : IPluginCreatorV3One {
    char const *getPluginName() const noexcept override { return "Third"; }
    char const *getPluginVersion() const noexcept override { return "1"; }
    char const *getPluginNamespace() const noexcept override { return ""; }
    PluginFieldCollection const *getFieldNames() noexcept override { return &kFields; }
    IPluginV3 *createPlugin(char const *, PluginFieldCollection const *fields, TensorRTPhase phase) noexcept override {
        return new Third(factorIn(fields), phase == TensorRTPhase::kBUILD);
    }
};
REGISTER_TENSORRT_PLUGIN(ThirdCreator);
