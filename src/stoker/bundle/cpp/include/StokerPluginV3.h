// The V3 plugins. Tensors are always linear, and a plugin runs with the first of its tactics.
#pragma once

#include "NvInferPluginBase.h"

namespace nvinfer1 {

class IPluginV3;
class IPluginCapability : public IVersionedInterface {};

class IPluginV3OneCore : public IPluginCapability {
   public:
    STOKER_INTERFACE("PLUGIN_V3ONE_CORE")
    virtual char const *getPluginName() const = 0;
    virtual char const *getPluginVersion() const = 0;
    virtual char const *getPluginNamespace() const = 0;
};

class IPluginV3OneBuild : public IPluginCapability {
   public:
    static constexpr int32_t kDEFAULT_FORMAT_COMBINATION_LIMIT = 100;
    STOKER_INTERFACE("PLUGIN_V3ONE_BUILD")
    virtual int32_t getNbOutputs() const = 0;
    virtual int32_t getOutputDataTypes(DataType *outputs, int32_t nbOutputs, DataType const *inputs,
                                       int32_t nbInputs) const = 0;
    virtual int32_t getOutputShapes(DimsExprs const *inputs, int32_t nbInputs, DimsExprs const *shapeInputs,
                                    int32_t nbShapeInputs, DimsExprs *outputs, int32_t nbOutputs,
                                    IExprBuilder &builder) = 0;
    virtual bool supportsFormatCombination(int32_t position, DynamicPluginTensorDesc const *inOut, int32_t nbInputs,
                                           int32_t nbOutputs) = 0;
    virtual int32_t configurePlugin(DynamicPluginTensorDesc const *in, int32_t nbInputs,
                                    DynamicPluginTensorDesc const *out, int32_t nbOutputs) = 0;
    virtual size_t getWorkspaceSize(DynamicPluginTensorDesc const *, int32_t, DynamicPluginTensorDesc const *,
                                    int32_t) const {
        return 0;
    }
    virtual int32_t getNbTactics() { return 0; }
    virtual int32_t getValidTactics(int32_t *, int32_t) { return 0; }
    virtual char const *getTimingCacheID() { return nullptr; }
    virtual int32_t getFormatCombinationLimit() { return kDEFAULT_FORMAT_COMBINATION_LIMIT; }
    virtual char const *getMetadataString() { return nullptr; }
};

class IPluginV3OneBuildV2 : public IPluginV3OneBuild {
   public:
    InterfaceInfo getInterfaceInfo() const override { return {"PLUGIN_V3ONE_BUILD", 2, 0}; }
    virtual int32_t getAliasedInput(int32_t) { return -1; }
};

class IPluginV3OneRuntime : public IPluginCapability {
   public:
    STOKER_INTERFACE("PLUGIN_V3ONE_RUNTIME")
    virtual int32_t setTactic(int32_t) { return 0; }
    virtual int32_t onShapeChange(PluginTensorDesc const *in, int32_t nbInputs, PluginTensorDesc const *out,
                                  int32_t nbOutputs) = 0;
    virtual int32_t enqueue(PluginTensorDesc const *in, PluginTensorDesc const *out, void const *const *inputs,
                            void *const *outputs, void *workspace, cudaStream_t stream) = 0;
    virtual IPluginV3 *attachToContext(IPluginResourceContext *context) = 0;
    virtual PluginFieldCollection const *getFieldsToSerialize() = 0;
};

class IPluginV3 : public IVersionedInterface, public stoker::Plugin {
   public:
    STOKER_INTERFACE("PLUGIN")
    virtual IPluginCapability *getCapabilityInterface(PluginCapabilityType type) = 0;
    virtual IPluginV3 *clone() = 0;

    IPluginV3OneCore *stokerCore() {
        return static_cast<IPluginV3OneCore *>(getCapabilityInterface(PluginCapabilityType::kCORE));
    }
    IPluginV3OneBuild *stokerBuild() {
        return static_cast<IPluginV3OneBuild *>(getCapabilityInterface(PluginCapabilityType::kBUILD));
    }
    IPluginV3OneRuntime *stokerRuntime() {
        return static_cast<IPluginV3OneRuntime *>(getCapabilityInterface(PluginCapabilityType::kRUNTIME));
    }

   private:
    bool stokerIsDynamic() const override { return true; }
    bool stokerTypes(DataType const *inputs, int32_t nbInputs, DataType *outputs, int32_t nbOutputs) override {
        return !stokerBuild()->getOutputDataTypes(outputs, nbOutputs, inputs, nbInputs);
    }
    bool stokerShapes(DimsExprs const *inputs, int32_t nbInputs, int32_t nbShapeInputs, DimsExprs *outputs,
                      int32_t nbOutputs, IExprBuilder &builder) override {
        return !stokerBuild()->getOutputShapes(inputs, nbInputs, inputs + nbInputs, nbShapeInputs, outputs, nbOutputs,
                                               builder);
    }
    bool stokerSupports(int32_t position, stoker::Operands const &x) override {
        stoker::Described<DynamicPluginTensorDesc> tensors(x);
        return stokerBuild()->supportsFormatCombination(position, tensors.in, x.nbInputs, x.nbOutputs);
    }
    bool stokerConfigure(stoker::Operands const &x) override {
        stoker::Described<DynamicPluginTensorDesc> tensors(x);
        return !stokerBuild()->configurePlugin(tensors.in, x.nbInputs, tensors.out, x.nbOutputs);
    }
    size_t stokerWorkspace(stoker::Operands const &x) override {
        stoker::Described<DynamicPluginTensorDesc> tensors(x);
        return stokerBuild() ? stokerBuild()->getWorkspaceSize(tensors.in, x.nbInputs, tensors.out, x.nbOutputs) : 0;
    }
    bool stokerReshape(stoker::Operands const &x) override {
        stoker::Described<PluginTensorDesc> tensors(x);
        return !stokerRuntime()->onShapeChange(tensors.in, x.nbInputs, tensors.out, x.nbOutputs);
    }
    int32_t stokerEnqueue(stoker::Operands const &x, void const *const *inputs, void **outputs, void *workspace,
                          cudaStream_t stream) override {
        stoker::Described<PluginTensorDesc> tensors(x);
        return stokerRuntime()->enqueue(tensors.in, tensors.out, inputs, outputs, workspace, stream);
    }
};

class IPluginCreatorV3One : public IPluginCreatorInterface {
   public:
    STOKER_INTERFACE("PLUGIN CREATOR_V3ONE")
    virtual IPluginV3 *createPlugin(char const *name, PluginFieldCollection const *fields, TensorRTPhase phase) = 0;
    virtual PluginFieldCollection const *getFieldNames() = 0;
    virtual char const *getPluginName() const = 0;
    virtual char const *getPluginVersion() const = 0;
    virtual char const *getPluginNamespace() const = 0;
};

} // namespace nvinfer1
