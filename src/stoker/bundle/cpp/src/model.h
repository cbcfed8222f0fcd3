// Part of running.cpp: a loaded engine, as TensorRT's API describes it. runtime/tensorrt/description.py is its twin.
#pragma once

#include <map>

#include "support.h"

namespace stoker {

using Shape = std::vector<int64_t>;

inline bool isKnown(Dims64 const &dims) {
    return std::none_of(dims.d, dims.d + dims.nbDims, [](int64_t size) { return size < 0; });
}

inline bool operator==(Dims64 const &a, Dims64 const &b) {
    return a.nbDims == b.nbDims && std::equal(a.d, a.d + std::max(a.nbDims, 0), b.d);
}

inline int64_t volume(int64_t const *sizes, size_t rank) {
    int64_t product = 1;
    for (size_t axis = 0; axis < rank; axis++)
        if (__builtin_mul_overflow(product, sizes[axis], &product)) refuse("a shape is too large for any memory.");
    return product;
}

inline std::string spelled(Dims64 const &dims) {
    std::string text = "[";
    for (int32_t axis = 0; axis < std::min(dims.nbDims, dims.MAX_DIMS); axis++)
        text += (axis ? ", " : "") + std::to_string(dims.d[axis]);
    return text + "]";
}

inline DataType typeNamed(char const *dtype, char const *tensor) {
    for (auto const &each : kTypeNames)
        if (!strcmp(each.numpy, dtype)) return each.type;
    refuse(
        "tensor '%s' is %s, for which TensorRT's API has no type. Build the engine with IBuilder or stoker-exec, "
        "which convert it.",
        tensor, dtype);
}

// `dims` is the API's. The engine's own shape has any implicit batch in front, and its axes in the order of memory.
struct Tensor : Binding {
    int number = 0,
        rankTensor = -1; // As the C runtime counts. The second holds the rank of an output whose rank varies.
    stoker_tensor const *info = nullptr;
    Layout layout{};
    int64_t channels = 0, limit = -1;
    bool isBatched = false;
    std::string description;
    std::vector<Dims64> shapes; // For each profile, the least, the usual and the greatest; and so below.
    std::vector<std::vector<int64_t>> values;
    std::vector<std::vector<int32_t>> narrowValues;
    std::vector<char> isBounded; // For each profile, whether it limits the shape.

    bool isInput() const { return mode == TensorIOMode::kINPUT; }

    Shape toEngine(Dims64 const &given, int64_t rows) const {
        Shape shape(given.d, given.d + given.nbDims);
        if (layout.fromEnd) {
            auto axis = shape.end() - layout.fromEnd;
            int64_t lanes = layout.lanes, count = *axis < 0 ? -1 : (*axis + lanes - 1) / lanes;
            if (layout.isLast) shape.erase(axis), shape.push_back(count * lanes);
            if (!layout.isLast) *axis = count, shape.push_back(lanes);
        }
        if (isBatched) shape.insert(shape.begin(), rows);
        return shape;
    }

    Dims64 fromEngine(int64_t const *sizes) const {
        Shape shape(sizes + isBatched, sizes + info->rank);
        if (layout.fromEnd) {
            int64_t last = shape.back();
            shape.pop_back();
            if (layout.isLast) shape.insert(shape.end() - (layout.fromEnd - 1), last);
            if (layout.lanes > 1) shape.end()[-layout.fromEnd] = channels;
        }
        if (shape.size() > Dims64::MAX_DIMS) refuse("tensor '%s' has more than the 8 axes that Dims holds.", name);
        Dims64 result{static_cast<int32_t>(shape.size()), {}};
        std::copy(shape.begin(), shape.end(), result.d);
        return result;
    }

    Dims64 fromEngine(Json const &sizes) const {
        int64_t shape[STOKER_MAX_RANK] = {};
        for (int axis = 0; axis < info->rank; axis++) shape[axis] = sizes.at(axis).number;
        return fromEngine(shape);
    }

    int64_t bytes(Dims64 const &given, int64_t rows) const {
        Shape shape = toEngine(given, rows);
        shape.push_back(bytesPerComponent);
        return volume(shape.data(), shape.size());
    }
};

struct Model {
    Model(std::string file, Caller caller_) : plan(std::move(file)), caller(caller_) {
        loaded.reset(
            stoker_load_from_memory(plan.data(), plan.size(), caller.isHostOnly ? STOKER_CPU : STOKER_AUTO, 0));
        check(loaded != nullptr, ErrorCode::kUNSPECIFIED_ERROR);
        core_text text = core_header(engine(), plan.data()), details = core_details(engine());
        Json header = Json::parse(text.data, text.size);
        notes = header["tensorrt"];
        layers = header["targets"].at(core_target(engine()))["layers"];
        calls = Json::parse(details.data, details.size)["calls"];
        profileCount = static_cast<int32_t>(
            std::max({header["profiles"].items.size(), notes["profile_values"].items.size(), size_t{1}}));
        maxRows = static_cast<int32_t>(notes["max_batch_size"].number);
        for (int number = 0; number < stoker_tensor_count(engine()); number++) add(number, header);
        for (Tensor &tensor : tensors) {
            tensor.formatDesc = tensor.description.c_str();
            if (!byName.emplace(tensor.name, &tensor).second)
                refuse(
                    "output '%s' has the name of an input, and TensorRT's API tells tensors apart by name. Build "
                    "the engine with IBuilder or stoker-exec.",
                    tensor.name);
        }
        for (int32_t profile = 0; profile < profileCount; profile++)
            for (Tensor const &tensor : tensors)
                bindingNames.push_back(tensor.name + (profile ? " [profile " + std::to_string(profile) + "]" : ""));
    }

    stoker_engine *engine() const { return loaded.get(); }

    Tensor const *find(char const *name) const {
        auto found = byName.find(orEmpty(name));
        return found == byName.end() ? nullptr : found->second;
    }

    Tensor const &named(char const *name) const {
        if (Tensor const *found = find(name)) return *found;
        std::string names;
        for (Tensor const &tensor : tensors) names += (names.empty() ? "'" : ", '") + std::string(tensor.name) + "'";
        refuse("the engine has no tensor named '%s'. It has %s.", orEmpty(name), names.c_str());
    }

    Tensor const &bound(int32_t index) const {
        if (index < 0 || static_cast<size_t>(index) >= bindingNames.size())
            refuse("there is no binding %d: the engine has %zu.", index, bindingNames.size());
        return tensors[index % tensors.size()];
    }

    // The place of a profile's bound in a tensor's `shapes` and `values`.
    size_t boundOf(int32_t profile, OptProfileSelector bound) const {
        if (profile < 0 || profile >= profileCount)
            refuse("there is no optimization profile %d: the engine has %d.", profile, profileCount);
        return 3 * profile + static_cast<uint32_t>(bound) % 3;
    }

    struct Before {
        bool operator()(char const *a, char const *b) const { return strcmp(a, b) < 0; }
    };

    std::string plan;
    Caller caller;
    std::unique_ptr<stoker_engine, void (*)(stoker_engine *)> loaded{nullptr, stoker_free_engine};
    Json notes, layers, calls;
    int32_t profileCount = 1, maxRows = 0; // With 0 rows, the batch is among the shapes.
    std::vector<Tensor> tensors;
    std::map<char const *, Tensor const *, Before> byName;
    std::vector<std::string> bindingNames;

   private:
    void add(int number, Json const &header) {
        stoker_tensor const *info = stoker_tensor_at(engine(), number);
        char const *name = info->name;
        for (Tensor &earlier : tensors)
            if (earlier.name + std::string(" (rank)") == name) return void(earlier.rankTensor = number);
        Tensor tensor{};
        Json const &declared = notes["shape_inputs"][name], &shared = notes["broadcast"];
        tensor.name = name, tensor.number = number, tensor.info = info;
        tensor.mode = info->is_input ? TensorIOMode::kINPUT : TensorIOMode::kOUTPUT;
        tensor.type = declared ? static_cast<DataType>(declared.number) : typeNamed(info->type, name);
        tensor.isShapeInput = declared || (info->is_input && core_decides_shapes(engine(), number));
        tensor.bytesPerComponent = tensor.type == DataType::kINT32 ? 4 : static_cast<int32_t>(info->element_bytes);
        tensor.format = static_cast<TensorFormat>(notes["formats"][name].number);
        for (Layout const &layout : kLayouts)
            if (layout.format == tensor.format) tensor.layout = layout;
        tensor.channels = notes["channels"][name].number;
        tensor.isBatched = maxRows > 1 && std::none_of(shared.items.begin(), shared.items.end(),
                                                       [&](Json const &each) { return each.text == name; });
        tensor.dims = tensor.fromEngine(info->shape);
        tensor.componentsPerElement = tensor.layout.lanes;
        tensor.vectorizedDim = tensor.layout.lanes > 1 ? tensor.dims.nbDims - tensor.layout.fromEnd : -1;
        for (auto const &each : kTypeNames)
            if (each.type == tensor.type)
                tensor.description = tensor.layout.title + (" " + (each.title + std::string(" format")));
        if (header["output_limits"][name]) tensor.limit = header["output_limits"][name].number;
        for (int32_t profile = 0; profile < profileCount && info->is_input; profile++)
            addBounds(tensor, header, profile);
        tensors.push_back(std::move(tensor));
    }

    // Programs size buffers by the greatest shape, so an input with no profile reports the one that it is tuned for.
    void addBounds(Tensor &tensor, Json const &header, int32_t profile) const {
        Json const &shapes = header["profiles"].at(profile)[tensor.name];
        for (size_t bound = 0; bound < 3; bound++) {
            Dims64 dims = tensor.fromEngine(shapes ? shapes.at(bound) : header["usual_shapes"][tensor.name]);
            for (int32_t axis = 0; axis < dims.nbDims; axis++)
                if (!shapes && !bound && tensor.dims.d[axis] < 0) dims.d[axis] = 1;
            tensor.shapes.push_back(dims);
            tensor.values.emplace_back();
            for (Json const &value : notes["profile_values"].at(profile)[tensor.name].at(bound).items)
                tensor.values.back().push_back(value.number);
            tensor.narrowValues.emplace_back(tensor.values.back().begin(), tensor.values.back().end());
        }
        tensor.isBounded.push_back(static_cast<bool>(shapes));
    }
};

} // namespace stoker
