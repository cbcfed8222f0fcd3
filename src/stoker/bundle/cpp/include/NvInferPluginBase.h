// What plugins of every generation share: fields, descriptors, shape expressions and the registry.
#pragma once

#include "NvInferRuntimeBase.h"

namespace nvinfer1 {

class PluginField {
   public:
    PluginField(char const *name_ = nullptr, void const *data_ = nullptr,
                PluginFieldType type_ = PluginFieldType::kUNKNOWN, int32_t length_ = 0) noexcept
        : name(name_), data(data_), type(type_), length(length_) {}
    char const *name;
    void const *data;
    PluginFieldType type;
    int32_t length;
};

struct PluginFieldCollection {
    int32_t nbFields{};
    PluginField const *fields{};
};

struct PluginTensorDesc {
    Dims dims;
    DataType type;
    TensorFormat format;
    float scale;
};

struct DynamicPluginTensorDesc {
    PluginTensorDesc desc;
    Dims min, max, opt;
};

class IDimensionExpr {
   public:
    bool isConstant() const noexcept { return mIsConstant; }
    stoker::Extent getConstantValue() const noexcept {
        return static_cast<stoker::Extent>(mIsConstant ? mValue : sizeof(stoker::Extent) == 4 ? INT32_MIN : INT64_MIN);
    }
    bool isSizeTensor() const noexcept { return mIsSizeTensor; }

   protected:
    int64_t mValue = 0;
    bool mIsConstant = false, mIsSizeTensor = false;
};

class DimsExprs {
   public:
    int32_t nbDims;
    IDimensionExpr const *d[Dims::MAX_DIMS];
};

class IExprBuilder : public INoCopy {
   public:
    virtual IDimensionExpr const *constant(int64_t value) noexcept = 0;
    virtual IDimensionExpr const *operation(DimensionOperation op, IDimensionExpr const &first,
                                            IDimensionExpr const &second) noexcept = 0;
    virtual IDimensionExpr const *declareSizeTensor(int32_t outputIndex, IDimensionExpr const &opt,
                                                    IDimensionExpr const &upper) noexcept = 0;
};

class IPluginResource : public IVersionedInterface {
   public:
    STOKER_INTERFACE("IPluginResource")
    virtual int32_t release() = 0;
    virtual IPluginResource *clone() = 0;
};

class IPluginResourceContext {
   public:
    virtual ~IPluginResourceContext() = default;
    virtual IGpuAllocator *getGpuAllocator() const noexcept = 0;
    virtual IErrorRecorder *getErrorRecorder() const noexcept = 0;
};

class IPluginCreatorInterface : public IVersionedInterface {};
class IPluginCreator;

class IPluginRegistry : public stoker::Reporter {
   public:
    using PluginLibraryHandle = void *;
    virtual bool registerCreator(IPluginCreatorInterface &creator, char const *pluginNamespace) noexcept = 0;
    virtual bool deregisterCreator(IPluginCreatorInterface const &creator) noexcept = 0;
    virtual IPluginCreatorInterface *getCreator(char const *name, char const *version,
                                                char const *pluginNamespace = "") noexcept = 0;
    virtual IPluginCreator *getPluginCreator(char const *name, char const *version,
                                             char const *pluginNamespace = "") noexcept = 0;
    virtual IPluginCreatorInterface *const *getAllCreators(int32_t *count) const noexcept = 0;
    IPluginCreatorInterface *const *getAllCreatorsRecursive(int32_t *count) noexcept { return getAllCreators(count); }
    virtual IPluginCreator *const *getPluginCreatorList(int32_t *count) const noexcept = 0;
    // Takes a library that was compiled against these headers.
    virtual PluginLibraryHandle loadLibrary(char const *path) noexcept = 0;
    virtual void deregisterLibrary(PluginLibraryHandle handle) noexcept = 0;
    virtual IPluginResource *acquirePluginResource(char const *key, IPluginResource *resource) noexcept = 0;
    virtual int32_t releasePluginResource(char const *key) noexcept = 0;
    bool isParentSearchEnabled() const noexcept { return true; }
    void setParentSearchEnabled(bool) noexcept {}
};

} // namespace nvinfer1

extern "C" TENSORRTAPI nvinfer1::IPluginRegistry *getPluginRegistry() noexcept;

namespace nvinfer1 {

inline IPluginRegistry *getBuilderPluginRegistry(EngineCapability) noexcept { return ::getPluginRegistry(); }

template <typename Creator>
class PluginRegistrar {
   public:
    PluginRegistrar() { ::getPluginRegistry()->registerCreator(mCreator, ""); }
    ~PluginRegistrar() { ::getPluginRegistry()->deregisterCreator(mCreator); }

   private:
    Creator mCreator{};
};

} // namespace nvinfer1

#define REGISTER_TENSORRT_PLUGIN(creator) \
    static nvinfer1::PluginRegistrar<creator> pluginRegistrar##creator {}

namespace stoker {

struct Operand {
    nvinfer1::DataType type;
    nvinfer1::Dims64 dims, min, opt, max;
};

// A plugin's inputs, and then its outputs.
struct Operands {
    Operand const *all;
    int32_t nbInputs, nbOutputs, batchSize;
};

// How the library calls a plugin. Each generation's base class answers, in the program's own types.
class Plugin {
   public:
    virtual ~Plugin() = default;
    // Whether its shapes include the batch.
    virtual bool stokerIsDynamic() const = 0;
    virtual bool stokerTypes(nvinfer1::DataType const *inputs, int32_t nbInputs, nvinfer1::DataType *outputs,
                             int32_t nbOutputs) = 0;
    virtual bool stokerShapes(nvinfer1::DimsExprs const *inputs, int32_t nbInputs, int32_t nbShapeInputs,
                              nvinfer1::DimsExprs *outputs, int32_t nbOutputs, nvinfer1::IExprBuilder &builder) = 0;
    virtual bool stokerSupports(int32_t position, Operands const &operands) = 0;
    virtual bool stokerConfigure(Operands const &operands) = 0;
    virtual size_t stokerWorkspace(Operands const &operands) = 0;
    virtual void stokerAttach(nvinfer1::IGpuAllocator *) {}
    virtual void stokerDetach() {}
    virtual bool stokerReshape(Operands const &) { return true; }
    virtual int32_t stokerEnqueue(Operands const &operands, void const *const *inputs, void **outputs, void *workspace,
                                  cudaStream_t stream) = 0;
};

// The operands as an array of Dims, DataType, PluginTensorDesc or DynamicPluginTensorDesc.
template <typename Item>
class Described {
   public:
    explicit Described(Operands const &operands)
        : in(new Item[static_cast<size_t>(operands.nbInputs + operands.nbOutputs)]), out(in + operands.nbInputs) {
        for (int32_t at = 0; at < operands.nbInputs + operands.nbOutputs; at++) fill(in[at], operands.all[at]);
    }
    Described(Described const &) = delete;
    ~Described() { delete[] in; }

    Item *const in, *const out;

   private:
    static void fill(nvinfer1::Dims &item, Operand const &x) { item = converted<Extent>(x.dims); }
    static void fill(nvinfer1::DataType &item, Operand const &x) { item = x.type; }
    static void fill(bool &isBroadcast, Operand const &) { isBroadcast = false; }
    static void fill(nvinfer1::PluginTensorDesc &item, Operand const &x) {
        item = {converted<Extent>(x.dims), x.type, nvinfer1::TensorFormat::kLINEAR, 1.0F};
    }
    static void fill(nvinfer1::DynamicPluginTensorDesc &item, Operand const &x) {
        item = {{}, converted<Extent>(x.min), converted<Extent>(x.max), converted<Extent>(x.opt)};
        fill(item.desc, x);
    }
};

} // namespace stoker
