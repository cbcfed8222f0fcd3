// Part of building.cpp: what the build asks of the program's plugins. sdk/plugins.py is the other end.
#pragma once

#include "stock_plugins.h"

namespace stoker {

// Records a plugin's arithmetic on sizes, for the compiler to repeat. An expression is known by its place in the list.
class Expressions final : public IExprBuilder {
   public:
    ~Expressions() override = default;

    // An input's size, which is null if only a run decides it.
    IDimensionExpr const *given(Json const &size) { return size ? constant(size.number) : add("\"given\""); }

    IDimensionExpr const *constant(int64_t value) noexcept override {
        return add("\"constant\"," + number(value))->beConstant(value);
    }

    IDimensionExpr const *operation(DimensionOperation op, IDimensionExpr const &first,
                                    IDimensionExpr const &second) noexcept override {
        using Op = DimensionOperation;
        int64_t a = node(first).value(), b = node(second).value();
        bool divides = op == Op::kFLOOR_DIV || op == Op::kCEIL_DIV;
        if (!first.isConstant() || !second.isConstant() || (divides && !b))
            return add("\"operation\"," + number(static_cast<int32_t>(op)) + "," + placeOf(&first) + "," +
                       placeOf(&second));
        bool isInexact = divides && a % b, isNegative = (a < 0) != (b < 0);
        return constant(op == Op::kSUM         ? a + b
                        : op == Op::kPROD      ? a * b
                        : op == Op::kMAX       ? std::max(a, b)
                        : op == Op::kMIN       ? std::min(a, b)
                        : op == Op::kSUB       ? a - b
                        : op == Op::kEQUAL     ? a == b
                        : op == Op::kLESS      ? a < b
                        : op == Op::kFLOOR_DIV ? a / b - (isInexact && isNegative)
                                               : a / b + (isInexact && !isNegative));
    }

    IDimensionExpr const *declareSizeTensor(int32_t output, IDimensionExpr const &opt,
                                            IDimensionExpr const &upper) noexcept override {
        return add("\"size\"," + number(output) + "," + placeOf(&opt) + "," + placeOf(&upper))->beSizeTensor();
    }

    std::string placeOf(IDimensionExpr const *expression) const {
        for (size_t at = 0; at < mNodes.size(); at++)
            if (mNodes[at].get() == expression) return number(static_cast<int64_t>(at));
        return "null";
    }

    std::string steps() const {
        return listOf(static_cast<int64_t>(mNodes.size()), [&](int64_t at) { return "[" + mNodes[at]->step + "]"; });
    }

   private:
    struct Node : IDimensionExpr {
        Node *beConstant(int64_t constant) { return mIsConstant = true, mValue = constant, this; }
        Node *beSizeTensor() { return mIsSizeTensor = true, this; }
        int64_t value() const { return mValue; }
        std::string step;
    };

    static Node const &node(IDimensionExpr const &expression) { return static_cast<Node const &>(expression); }

    Node *add(std::string step) {
        mNodes.emplace_back(new Node);
        return mNodes.back()->step = std::move(step), mNodes.back().get();
    }

    std::vector<std::unique_ptr<Node>> mNodes;
};

inline std::string spelledFields(Fields const &fields, Outgoing &message) {
    return listOf(static_cast<int64_t>(fields.all.size()), [&](int64_t at) {
        Fields::Field const &field = fields.all[at];
        return listOf({quoted(field.name), number(static_cast<int32_t>(field.type)), message.keep(field.bytes)});
    });
}

// Owns a plugin of either generation.
class HeldPlugin {
   public:
    HeldPlugin(IPluginV2 *v2_, IPluginV3 *v3_, Caller caller) : v2(v2_), v3(v3_), mCaller(caller) {
        if (!v2 && !v3) refuse("a plugin's clone(), or its creator's createPlugin(), returned null.");
    }
    HeldPlugin(HeldPlugin const &) = delete;
    ~HeldPlugin() {
        if (v2) v2->destroy();
        delete v3;
    }

    // Not every clone() passes the namespace on.
    static std::unique_ptr<HeldPlugin> cloned(IPluginV2 const *v2, IPluginV3 *v3, Caller caller) {
        std::unique_ptr<HeldPlugin> held(
            new HeldPlugin(v2 ? v2->clone() : nullptr, v3 ? v3->clone() : nullptr, caller));
        if (v2) held->setNamespace(v2->getPluginNamespace());
        return held;
    }

    void setNamespace(char const *space) { v2->setPluginNamespace((mNamespace = orEmpty(space)).c_str()); }

    std::string described(int64_t index, Outgoing &message) {
        if (v2 && v2->getTensorRTVersion() == StockPlugin::kMark)
            return "{\"stock\":" +
                   listOf({quoted(v2->getPluginType()), spelledFields(static_cast<StockPlugin *>(v2)->fields, message),
                           number(v2)}) +
                   "}";
        IPluginV3OneCore *core = v3 ? v3->stokerCore() : nullptr;
        if (v3 && !(core && v3->stokerBuild() && v3->stokerRuntime()))
            refuse("a V3 plugin must have all three capabilities while an engine is built.");
        for (int32_t at = 0; v3 && v3->stokerBuild()->getInterfaceInfo().major > 1 && at < nbOutputs(); at++)
            if (static_cast<IPluginV3OneBuildV2 *>(v3->stokerBuild())->getAliasedInput(at) >= 0)
                refuse("a plugin's output cannot alias an input. Have it write output %d itself.", at);
        return "{\"plugin\":" +
               listOf({number(index), v2 ? number(v2) : number(v3),
                       quoted(orEmpty(v2 ? v2->getPluginType() : core->getPluginName())),
                       quoted(orEmpty(v2 ? v2->getPluginVersion() : core->getPluginVersion())),
                       quoted(v2 ? mNamespace : orEmpty(core->getPluginNamespace())), number(nbOutputs()),
                       number(v2 != nullptr), number(plugin().stokerIsDynamic())}) +
               "}";
    }

    std::string types(Json const &given) {
        std::vector<DataType> inputs, outputs(nbOutputs());
        for (Json const &type : given.items) inputs.push_back(static_cast<DataType>(type.number));
        if (!plugin().stokerTypes(inputs.data(), static_cast<int32_t>(inputs.size()), outputs.data(), nbOutputs()))
            refuse("its getOutputDataTypes() failed");
        return listOf(nbOutputs(), [&](int64_t at) { return number(static_cast<int32_t>(outputs[at])); });
    }

    // `given` has the shapes of the inputs, and then the values of the shape inputs.
    std::string shapes(Json const &given, int32_t nbShapeInputs) {
        Expressions builder;
        std::vector<DimsExprs> inputs, outputs(nbOutputs(), DimsExprs{});
        for (Json const &shape : given.items) {
            if (shape.items.size() > Dims64::MAX_DIMS) refuse("one of its inputs has more than 8 axes");
            inputs.push_back({});
            for (Json const &size : shape.items) inputs.back().d[inputs.back().nbDims++] = builder.given(size);
        }
        if (!plugin().stokerShapes(inputs.data(), static_cast<int32_t>(inputs.size()) - nbShapeInputs, nbShapeInputs,
                                   outputs.data(), nbOutputs(), builder))
            refuse("it could not give its outputs' shapes. Only IPluginV2DynamicExt and IPluginV3 take dynamic ones");
        std::string places = listOf(nbOutputs(), [&](int64_t at) {
            if (outputs[at].nbDims < 0 || outputs[at].nbDims > Dims64::MAX_DIMS)
                refuse("it gave a shape that is not valid");
            return listOf(outputs[at].nbDims, [&](int64_t axis) { return builder.placeOf(outputs[at].d[axis]); });
        });
        return listOf({builder.steps(), places});
    }

    std::string supports(int32_t position, Json const &described) {
        std::vector<Operand> all;
        return number(plugin().stokerSupports(position, operands(described, all)));
    }

    // Takes a clone through the steps that TensorRT would, and gives its fields, its tactic and its workspace.
    std::string finish(Json const &described, Outgoing &message) {
        std::vector<Operand> all;
        Operands given = operands(described, all);
        std::unique_ptr<HeldPlugin> twin = cloned(v2, v3, mCaller);
        if (!twin->plugin().stokerConfigure(given)) refuse("its configurePlugin() failed");
        if (v2) return listOf({spelledFields(twin->serialized(), message), "0", "null"});
        std::vector<int32_t> tactics(std::max(twin->v3->stokerBuild()->getNbTactics(), 0));
        if (!tactics.empty())
            twin->v3->stokerBuild()->getValidTactics(tactics.data(), static_cast<int32_t>(tactics.size()));
        int32_t tactic = tactics.empty() ? 0 : tactics[0];
        twin->v3->stokerRuntime()->setTactic(tactic);
        Fields fields = copyOf(twin->v3->stokerRuntime()->getFieldsToSerialize(), mCaller);
        auto workspace = static_cast<int64_t>(twin->plugin().stokerWorkspace(given));
        return listOf({spelledFields(fields, message), number(tactic), number(workspace)});
    }

    IPluginV2 *const v2;
    IPluginV3 *const v3;

   private:
    Plugin &plugin() const { return v2 ? static_cast<Plugin &>(*v2) : *v3; }
    int32_t nbOutputs() const { return std::max(v2 ? v2->getNbOutputs() : v3->stokerBuild()->getNbOutputs(), 0); }

    // From the batch size, and each tensor's type, shape, and least, usual and greatest shape.
    Operands operands(Json const &described, std::vector<Operand> &all) const {
        for (Json const &x : described.at(1).items)
            all.push_back({static_cast<DataType>(x.at(0).number), x.at(1).dims(), x.at(2).dims(), x.at(3).dims(),
                           x.at(4).dims()});
        return {all.data(), static_cast<int32_t>(all.size()) - nbOutputs(), nbOutputs(),
                static_cast<int32_t>(described.at(0).number)};
    }

    Fields serialized() {
        if (v2->initialize()) refuse("its initialize() failed");
        Fields fields;
        fields.all.push_back(
            {"stoker.serialized", PluginFieldType::kUNKNOWN, std::string(v2->getSerializationSize(), '\0')});
        v2->serialize(&fields.all[0].bytes[0]);
        v2->terminate();
        return fields;
    }

    Caller mCaller;
    std::string mNamespace;
};

// Those of the program's own, for the ONNX parser: each one's address, name, version, namespace and fields.
inline std::string listCreators(Outgoing &message) {
    int32_t count = 0;
    IPluginCreatorInterface *const *creators = ::getPluginRegistry()->getAllCreators(&count);
    auto describe = [&](void const *address, auto *creator) {
        Fields names;
        PluginFieldCollection const *listed = creator->getFieldNames();
        for (int32_t at = 0; listed && at < listed->nbFields; at++)
            names.all.push_back({orEmpty(listed->fields[at].name), listed->fields[at].type, ""});
        return listOf({number(address), quoted(orEmpty(creator->getPluginName())),
                       quoted(orEmpty(creator->getPluginVersion())), quoted(orEmpty(creator->getPluginNamespace())),
                       spelledFields(names, message)});
    };
    return listOf(count, [&](int64_t at) {
        IPluginCreator *v2 = asV2(creators[at]);
        if (v2 && v2->getTensorRTVersion() == StockPlugin::kMark) return std::string("null");
        return v2 ? describe(creators[at], v2)
                  : describe(creators[at], static_cast<IPluginCreatorV3One *>(creators[at]));
    });
}

inline std::unique_ptr<HeldPlugin> createPlugin(IPluginCreatorInterface *creator, char const *name, Fields &fields,
                                                Caller caller) {
    IPluginCreator *v2 = asV2(creator);
    auto *v3 = v2 ? nullptr : static_cast<IPluginCreatorV3One *>(creator);
    PluginFieldCollection const *given = fields.collection(caller);
    std::unique_ptr<HeldPlugin> held(new HeldPlugin(v2 ? v2->createPlugin(name, given) : nullptr,
                                                    v3 ? v3->createPlugin(name, given, TensorRTPhase::kBUILD) : nullptr,
                                                    caller));
    if (v2) held->setNamespace(v2->getPluginNamespace());
    return held;
}

} // namespace stoker
