// Part of running.cpp: an engine's layers, as text or JSON. Under the default verbosity a layer is its name alone.
#pragma once

#include "model.h"

namespace stoker {

class Inspector final : public IEngineInspector {
   public:
    Inspector(std::shared_ptr<Model const> model, ICudaEngine const &engine)
        : mModel(std::move(model)), mVerbosity(engine.getProfilingVerbosity()) {
        reportAs(engine);
    }

    char const *getLayerInformation(int32_t index, LayerInformationFormat format) const noexcept override {
        return attempt(*this, "IEngineInspector::getLayerInformation", "", [&] {
            Json const &layer = mModel->layers.at(index);
            if (!layer) refuse("there is no layer %d: the engine has %zu.", index, mModel->layers.items.size());
            return (mText = mVerbosity == ProfilingVerbosity::kNONE ? "" : described(layer, format) + "\n").c_str();
        });
    }

    char const *getEngineInformation(LayerInformationFormat format) const noexcept override {
        bool isJson = format == LayerInformationFormat::kJSON;
        std::string layers, names, between = isJson ? ",\n" : "\n";
        for (Json const &layer : mModel->layers.items)
            if (mVerbosity != ProfilingVerbosity::kNONE)
                layers += (layers.empty() ? "" : between) + described(layer, format);
        for (Tensor const &tensor : mModel->tensors)
            names += (names.empty() ? "" : between) + (isJson ? quoted(tensor.name) : tensor.name);
        mText = isJson ? "{\"Layers\": [" + layers + "],\n\"Bindings\": [" + names + "]}"
                       : "Layers:\n" + layers + "\n\nBindings:\n" + names + "\n";
        return mText.c_str();
    }

   private:
    std::string described(Json const &layer, LayerInformationFormat format) const {
        bool isJson = format == LayerInformationFormat::kJSON;
        if (mVerbosity != ProfilingVerbosity::kDETAILED)
            return isJson ? quoted(layer["name"].text) : layer["name"].text;
        char const *members[][2] = {
            {"Name", "name"}, {"LayerType", "kind"}, {"Precision", "precision"}, {"TacticName", "tactic"}};
        std::string text;
        for (auto const &member : members) {
            std::string const &value = layer[member[1]].text;
            text += (text.empty() ? "" : ", ") +
                    (isJson ? quoted(member[0]) + ": " + quoted(value) : member[0] + (": " + value));
        }
        return isJson ? "{" + text + "}" : text;
    }

    std::shared_ptr<Model const> mModel;
    ProfilingVerbosity mVerbosity;
    mutable std::string mText;
};

} // namespace stoker
