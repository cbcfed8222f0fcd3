// Part of building.cpp: the creators of the plugins that are operators of the compiler. Such a plugin only carries its
// fields to the network, and the engine holds its code.
#pragma once

#include "child.h"

namespace stoker {

class StockPlugin final : public IPluginV2 {
   public:
    static constexpr int32_t kMark = -1;

    StockPlugin(char const *name, Fields fields_) : fields(std::move(fields_)), mName(name) {}
    int32_t getTensorRTVersion() const override { return kMark; }
    char const *getPluginType() const override { return mName; }
    char const *getPluginVersion() const override { return "1"; }
    char const *getPluginNamespace() const override { return ""; }
    int32_t getNbOutputs() const override { return 4; }
    IPluginV2 *clone() const override { return new StockPlugin(mName, fields); }
    void destroy() override { delete this; }

    // It is never asked to work itself.
    Dims getOutputDimensions(int32_t, Dims const *, int32_t) override { return kInvalidDims; }
    bool supportsFormat(DataType, PluginFormat format) const override { return format == TensorFormat::kLINEAR; }
    void configureWithFormat(Dims const *, int32_t, Dims const *, int32_t, DataType, PluginFormat, int32_t) override {}
    int32_t initialize() override { return 0; }
    void terminate() override {}
    size_t getWorkspaceSize(int32_t) const override { return 0; }
    int32_t enqueue(int32_t, void const *const *, PluginOutputs, void *, cudaStream_t) override { return 1; }
    size_t getSerializationSize() const override { return 0; }
    void serialize(void *) const override {}
    void setPluginNamespace(char const *) override {}

    Fields fields;

   private:
    char const *mName;
};

inline Fields copyOf(PluginFieldCollection const *given, Caller caller) {
    Fields fields;
    for (int32_t at = 0; given && at < given->nbFields; at++) {
        PluginField const &field = given->fields[at];
        int64_t size = field.data ? (std::max(field.length, 0) * Fields::bitsOf(field.type, caller) + 7) / 8 : 0;
        fields.all.push_back({orEmpty(field.name),
                              field.type,
                              {size ? static_cast<char const *>(field.data) : "", static_cast<size_t>(size)}});
    }
    return fields;
}

class StockCreator final : public IPluginCreator {
   public:
    explicit StockCreator(char const *name) : mName(name) {
        for (auto const &field : kStockFields)
            if (!strcmp(field.plugin, name)) mFields.all.push_back({field.name, field.type, std::string(4, '\0')});
        mNames = mFields.collection(kCaller);
    }
    int32_t getTensorRTVersion() const override { return StockPlugin::kMark; }
    char const *getPluginName() const override { return mName; }
    char const *getPluginVersion() const override { return "1"; }
    char const *getPluginNamespace() const override { return ""; }
    void setPluginNamespace(char const *) override {}
    PluginFieldCollection const *getFieldNames() override { return mNames; }
    IPluginV2 *deserializePlugin(char const *, void const *, size_t) override { return nullptr; }

    // TensorRT's own creators read one value whatever the length says, and a switch as one byte.
    IPluginV2 *createPlugin(char const *, PluginFieldCollection const *given) override {
        Fields fields;
        for (int32_t at = 0; given && at < given->nbFields; at++)
            for (Fields::Field field : mFields.all) {
                if (field.name != orEmpty(given->fields[at].name) || !given->fields[at].data) continue;
                bool isSwitch = field.name == "shareLocation" || field.name == "isNormalized" ||
                                field.name == "clipBoxes" || field.name == "caffeSemantics" ||
                                field.name == "score_activation" || field.name == "class_agnostic";
                memcpy(&field.bytes[0], given->fields[at].data, isSwitch ? 1 : 4);
                fields.all.push_back(field);
            }
        return new StockPlugin(mName, fields);
    }

   private:
    char const *mName;
    Fields mFields;
    PluginFieldCollection const *mNames;
};

__attribute__((constructor)) static void registerStockPlugins() {
    for (auto const &field : kStockFields)
        if (!::getPluginRegistry()->getCreator(field.plugin, "1"))
            ::getPluginRegistry()->registerCreator(*new StockCreator(field.plugin), "");
}

} // namespace stoker
