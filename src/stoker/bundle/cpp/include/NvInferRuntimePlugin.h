// The V2 plugins: IPluginV2, IPluginV2Ext, IPluginV2IOExt and IPluginV2DynamicExt. Tensors are always linear.
#pragma once

#include "NvInferPluginBase.h"

// A derived generation adds overloads on purpose.
#pragma GCC system_header

namespace nvinfer1 {

#if NV_TENSORRT_MAJOR < 8
using PluginOutputs = void **;
#else
using PluginOutputs = void *const *;
#endif

class IPluginV2 : public stoker::Plugin {
   public:
    virtual int32_t getTensorRTVersion() const { return NV_TENSORRT_VERSION; }
    virtual char const *getPluginType() const = 0;
    virtual char const *getPluginVersion() const = 0;
    virtual int32_t getNbOutputs() const = 0;
    virtual Dims getOutputDimensions(int32_t index, Dims const *inputs, int32_t nbInputs) = 0;
    virtual bool supportsFormat(DataType type, PluginFormat format) const = 0;
    virtual void configureWithFormat(Dims const *inputs, int32_t nbInputs, Dims const *outputs, int32_t nbOutputs,
                                     DataType type, PluginFormat format, int32_t maxBatchSize) = 0;
    virtual int32_t initialize() = 0;
    virtual void terminate() = 0;
    virtual size_t getWorkspaceSize(int32_t maxBatchSize) const = 0;
    virtual int32_t enqueue(int32_t batchSize, void const *const *inputs, PluginOutputs outputs, void *workspace,
                            cudaStream_t stream) = 0;
    virtual size_t getSerializationSize() const = 0;
    virtual void serialize(void *buffer) const = 0;
    virtual void destroy() = 0;
    virtual IPluginV2 *clone() const = 0;
    virtual void setPluginNamespace(char const *pluginNamespace) = 0;
    virtual char const *getPluginNamespace() const = 0;

   protected:
    // A size that only a run decides becomes -1.
    static Dims plain(DimsExprs const &shape) {
        Dims dims{shape.nbDims, {}};
        for (int32_t axis = 0; axis < shape.nbDims; axis++)
            dims.d[axis] = shape.d[axis]->isConstant() ? shape.d[axis]->getConstantValue() : -1;
        return dims;
    }

   private:
    bool stokerIsDynamic() const override { return false; }
    bool stokerTypes(DataType const *inputs, int32_t nbInputs, DataType *outputs, int32_t nbOutputs) override {
        for (int32_t at = 0; at < nbOutputs; at++) outputs[at] = nbInputs ? inputs[0] : DataType::kFLOAT;
        return true;
    }
    bool stokerShapes(DimsExprs const *inputs, int32_t nbInputs, int32_t, DimsExprs *outputs, int32_t nbOutputs,
                      IExprBuilder &builder) override {
        Dims *given = new Dims[nbInputs];
        bool isFixed = true;
        for (int32_t at = 0; at < nbInputs; at++) given[at] = plain(inputs[at]);
        for (int32_t at = 0; at < nbOutputs; at++) {
            Dims dims = getOutputDimensions(at, given, nbInputs);
            outputs[at].nbDims = dims.nbDims;
            for (int32_t axis = 0; axis < dims.nbDims && axis < Dims::MAX_DIMS; axis++) {
                outputs[at].d[axis] = builder.constant(dims.d[axis]);
                isFixed = isFixed && dims.d[axis] >= 0;
            }
        }
        delete[] given;
        return isFixed;
    }
    bool stokerSupports(int32_t, stoker::Operands const &x) override {
        return supportsFormat(x.all[0].type, TensorFormat::kLINEAR);
    }
    bool stokerConfigure(stoker::Operands const &x) override {
        stoker::Described<Dims> dims(x);
        configureWithFormat(dims.in, x.nbInputs, dims.out, x.nbOutputs, x.all[0].type, TensorFormat::kLINEAR,
                            x.batchSize);
        return true;
    }
    size_t stokerWorkspace(stoker::Operands const &x) override { return getWorkspaceSize(x.batchSize); }
    int32_t stokerEnqueue(stoker::Operands const &x, void const *const *inputs, void **outputs, void *workspace,
                          cudaStream_t stream) override {
        return enqueue(x.batchSize, inputs, outputs, workspace, stream);
    }
};

class IPluginV2Ext : public IPluginV2 {
   public:
    virtual DataType getOutputDataType(int32_t index, DataType const *inputTypes, int32_t nbInputs) const = 0;
    virtual bool isOutputBroadcastAcrossBatch(int32_t, bool const *, int32_t) const { return false; }
    virtual bool canBroadcastInputAcrossBatch(int32_t) const { return false; }
    virtual void configurePlugin(Dims const *inputs, int32_t nbInputs, Dims const *outputs, int32_t nbOutputs,
                                 DataType const *inputTypes, DataType const *outputTypes, bool const *inputIsBroadcast,
                                 bool const *outputIsBroadcast, PluginFormat format, int32_t maxBatchSize) = 0;
    // The handles of cuDNN and cuBLAS are null, as they are by default in release 10.
    virtual void attachToContext(cudnnContext *, cublasContext *, IGpuAllocator *) {}
    virtual void detachFromContext() {}
    IPluginV2Ext *clone() const override = 0;
    void configureWithFormat(Dims const *, int32_t, Dims const *, int32_t, DataType, PluginFormat, int32_t) override {}

   private:
    bool stokerTypes(DataType const *inputs, int32_t nbInputs, DataType *outputs, int32_t nbOutputs) override {
        for (int32_t at = 0; at < nbOutputs; at++) outputs[at] = getOutputDataType(at, inputs, nbInputs);
        return true;
    }
    bool stokerConfigure(stoker::Operands const &x) override {
        stoker::Described<Dims> dims(x);
        stoker::Described<DataType> types(x);
        stoker::Described<bool> isBroadcast(x);
        configurePlugin(dims.in, x.nbInputs, dims.out, x.nbOutputs, types.in, types.out, isBroadcast.in,
                        isBroadcast.out, TensorFormat::kLINEAR, x.batchSize);
        return true;
    }
    void stokerAttach(IGpuAllocator *allocator) override { attachToContext(nullptr, nullptr, allocator); }
    void stokerDetach() override { detachFromContext(); }
};

class IPluginV2IOExt : public IPluginV2Ext {
   public:
    virtual void configurePlugin(PluginTensorDesc const *in, int32_t nbInputs, PluginTensorDesc const *out,
                                 int32_t nbOutputs) = 0;
    virtual bool supportsFormatCombination(int32_t position, PluginTensorDesc const *inOut, int32_t nbInputs,
                                           int32_t nbOutputs) const = 0;
    void configurePlugin(Dims const *, int32_t, Dims const *, int32_t, DataType const *, DataType const *, bool const *,
                         bool const *, PluginFormat, int32_t) override {}
    bool supportsFormat(DataType, PluginFormat) const override { return false; }

   private:
    bool stokerSupports(int32_t position, stoker::Operands const &x) override {
        return supportsFormatCombination(position, stoker::Described<PluginTensorDesc>(x).in, x.nbInputs, x.nbOutputs);
    }
    bool stokerConfigure(stoker::Operands const &x) override {
        stoker::Described<PluginTensorDesc> tensors(x);
        configurePlugin(tensors.in, x.nbInputs, tensors.out, x.nbOutputs);
        return true;
    }
};

class IPluginV2DynamicExt : public IPluginV2Ext {
   public:
    static constexpr int32_t kFORMAT_COMBINATION_LIMIT = 100;
    IPluginV2DynamicExt *clone() const override = 0;
    virtual DimsExprs getOutputDimensions(int32_t index, DimsExprs const *inputs, int32_t nbInputs,
                                          IExprBuilder &builder) = 0;
    virtual bool supportsFormatCombination(int32_t position, PluginTensorDesc const *inOut, int32_t nbInputs,
                                           int32_t nbOutputs) = 0;
    virtual void configurePlugin(DynamicPluginTensorDesc const *in, int32_t nbInputs,
                                 DynamicPluginTensorDesc const *out, int32_t nbOutputs) = 0;
    virtual size_t getWorkspaceSize(PluginTensorDesc const *in, int32_t nbInputs, PluginTensorDesc const *out,
                                    int32_t nbOutputs) const = 0;
    virtual int32_t enqueue(PluginTensorDesc const *in, PluginTensorDesc const *out, void const *const *inputs,
                            void *const *outputs, void *workspace, cudaStream_t stream) = 0;

    // The forms for fixed shapes are never called.
    Dims getOutputDimensions(int32_t, Dims const *, int32_t) override { return {-1, {}}; }
    bool supportsFormat(DataType, PluginFormat) const override { return false; }
    void configurePlugin(Dims const *, int32_t, Dims const *, int32_t, DataType const *, DataType const *, bool const *,
                         bool const *, PluginFormat, int32_t) override {}
    size_t getWorkspaceSize(int32_t) const override { return 0; }
    int32_t enqueue(int32_t, void const *const *, PluginOutputs, void *, cudaStream_t) override { return 1; }

   private:
    bool stokerIsDynamic() const override { return true; }
    bool stokerShapes(DimsExprs const *inputs, int32_t nbInputs, int32_t, DimsExprs *outputs, int32_t nbOutputs,
                      IExprBuilder &builder) override {
        for (int32_t at = 0; at < nbOutputs; at++) outputs[at] = getOutputDimensions(at, inputs, nbInputs, builder);
        return true;
    }
    bool stokerSupports(int32_t position, stoker::Operands const &x) override {
        return supportsFormatCombination(position, stoker::Described<PluginTensorDesc>(x).in, x.nbInputs, x.nbOutputs);
    }
    bool stokerConfigure(stoker::Operands const &x) override {
        stoker::Described<DynamicPluginTensorDesc> tensors(x);
        configurePlugin(tensors.in, x.nbInputs, tensors.out, x.nbOutputs);
        return true;
    }
    bool stokerReshape(stoker::Operands const &x) override { return stokerConfigure(x); }
    size_t stokerWorkspace(stoker::Operands const &x) override {
        stoker::Described<PluginTensorDesc> tensors(x);
        return getWorkspaceSize(tensors.in, x.nbInputs, tensors.out, x.nbOutputs);
    }
    int32_t stokerEnqueue(stoker::Operands const &x, void const *const *inputs, void **outputs, void *workspace,
                          cudaStream_t stream) override {
        stoker::Described<PluginTensorDesc> tensors(x);
        return enqueue(tensors.in, tensors.out, inputs, outputs, workspace, stream);
    }
};

class IPluginCreator : public IPluginCreatorInterface {
   public:
    STOKER_INTERFACE("PLUGIN CREATOR_V1")
    virtual int32_t getTensorRTVersion() const { return NV_TENSORRT_VERSION; }
    virtual char const *getPluginName() const = 0;
    virtual char const *getPluginVersion() const = 0;
    virtual PluginFieldCollection const *getFieldNames() = 0;
    virtual IPluginV2 *createPlugin(char const *name, PluginFieldCollection const *fields) = 0;
    virtual IPluginV2 *deserializePlugin(char const *name, void const *data, size_t bytes) = 0;
    virtual void setPluginNamespace(char const *pluginNamespace) = 0;
    virtual char const *getPluginNamespace() const = 0;
};

} // namespace nvinfer1
