"""Writing the C++ building classes. Each method is one line, which hands its arguments to the Python member."""

from __future__ import annotations

import enum
import json
import sys
from collections.abc import Iterator, Sequence

import stoker.tensorrt as trt
from stoker.bundle.nvinfer import ENUM_MAX, GENERATED, PARSER_ENUMS, enum_declaration, members_of
from stoker.tensorrt.plugin_layers import BUILT_IN, IPluginCreator

from .callbacks import CALLBACKS
from .description import PARSER_CLASSES, Class, Method, classes

# Each is passed as a pointer and a length.
_ARRAYS = {
    "Tensors": "ITensor *const *",
    "Floats": "float const *",
    "Int32s": "int32_t const *",
    "Int64s": "int64_t const *",
    "Texts": "char const *const *",
    "Bytes": "void const *",
}
_SPELLINGS = {"Text": "char const *", "Extent": "stoker::Extent", "Value": "stoker::Value"}
_READINGS = {
    "void": "{}",
    "Value": "return {}",
    "bool": "return {}.integer != 0",
    "float": "return static_cast<float>({}.real)",
    "double": "return {}.real",
    "Text": "return {}.address<char const>()",
    "Dims": "return stoker::converted<stoker::Extent>({}.dims)",
    "DimsHW": "return {}.heightAndWidth()",
    "Permutation": "return {}.permutation()",
    "Weights": "return {}.weights()",
}
_BUILDER = """
static inline IBuilder *createInferBuilder(ILogger &logger) noexcept {
    return static_cast<IBuilder *>(stokerCreateBuilder(logger, stoker::kCaller));
}
"""
_PARSER_START = """
#include <string>
#include <utility>
#include <vector>

#include "NvInfer.h"

#define NV_ONNX_PARSER_MAJOR 0
#define NV_ONNX_PARSER_MINOR 1
#define NV_ONNX_PARSER_PATCH 0
constexpr int32_t NV_ONNX_PARSER_VERSION = 100;
static inline int getNvOnnxParserVersion() noexcept { return NV_ONNX_PARSER_VERSION; }

using SubGraph_t = std::pair<std::vector<size_t>, bool>;
using SubGraphCollection_t = std::vector<SubGraph_t>;

namespace nvonnxparser {

using nvinfer1::ITensor;
using OnnxParserFlags = uint32_t;
"""
_PARSER_END = """
inline IParser *createParser(nvinfer1::INetworkDefinition &network, nvinfer1::ILogger &logger) noexcept {
    return network.stokerParser(logger).object<IParser>();
}

// Refitting is offered in Python only, so there is never an IRefitter to make one from.
class IParserRefitter {};
inline IParserRefitter *createParserRefitter(nvinfer1::IRefitter &, nvinfer1::ILogger &) noexcept { return nullptr; }

}  // namespace nvonnxparser
"""


def building_headers() -> dict[str, str]:
    """By name. `generated.h` is private to the library."""
    described = classes()
    names = {each.name for each in described}
    of_parser = [each for each in described if each.name in PARSER_CLASSES]
    builder = _classes([each for each in described if each not in of_parser], names)
    enums = (enum_declaration(name, members_of(kind)) for name, kind in PARSER_ENUMS.items())
    start = f'{GENERATED}\n#include "StokerRemote.h"\n\nnamespace nvinfer1 {{\n'
    return {
        "StokerBuilder.h": "\n".join([start, *builder, _BUILDER, "}  // namespace nvinfer1\n"]),
        "NvOnnxParser.h": "\n".join(
            [GENERATED, _PARSER_START, ENUM_MAX, *enums, *_classes(of_parser, names), _PARSER_END]
        ),
        "generated.h": _private_header(described),
    }


def _private_header(described: Sequence[Class]) -> str:
    fields = (
        f'    {{"{plugin}", "{field.name}", PluginFieldType::k{field.type.name}}},\n'
        for plugin in BUILT_IN
        for field in IPluginCreator(plugin).field_names
    )
    python = "".join(f"\\{byte:03o}" for byte in sys.executable.encode(errors="surrogateescape"))
    return (
        f"{GENERATED}\n#define STOKER_CLASSES(X) {' '.join(f'X({each.name})' for each in described)}\n\n"
        f'namespace stoker {{\n\nconstexpr char kPython[] = "{python}";\n\n'
        "constexpr struct { char const *plugin, *name; PluginFieldType type; } kStockFields[] = {\n"
        f"{''.join(fields)}}};\n\n}}  // namespace stoker\n"
    )


def _classes(described: Sequence[Class], names: set[str]) -> Iterator[str]:
    """The methods are defined after all the classes, which refer to each other."""
    yield from (f"class {each.name};" for each in described)
    for each in described:
        yield f"\nclass {each.name} : public {each.base} {{\n   public:"
        yield from (f"    {_spelled(method.result)} {_signature(method)};" for method in each.methods)
        yield from (f"    {line.replace(' {', ' noexcept {', 1)}" for line in each.verbatim)
        yield "};"
    for each in described:
        for method in each.methods:
            arguments = ", ".join(_argument(kind, name, names) for kind, name in method.parameters)
            call = f'stokerInvoke("{each.name}::{method.name}", {json.dumps(method.member)}, {{{arguments}}})'
            body = _reading(method.result, names).format(call)
            yield f"\ninline {_spelled(method.result)} {each.name}::{_signature(method)} {{\n    {body};\n}}"


def _spelled(kind: str) -> str:
    return _SPELLINGS.get(kind, kind)


def _signature(method: Method) -> str:
    def parameter(kind: str, name: str) -> str:
        if kind in _ARRAYS:
            return f"{_ARRAYS[kind]}{name}, {'size_t' if kind == 'Bytes' else 'int32_t'} {name}Length"
        return f"{'Dims const&' if kind == 'Dims' else _spelled(kind)} {name}"

    parameters = ", ".join(parameter(*each) for each in method.parameters)
    return f"{method.name}({parameters}){' const' * method.is_const} noexcept"


def _class_of(kind: str) -> str:
    return kind.rstrip("*&").removesuffix(" const")


def _argument(kind: str, name: str, remote: set[str]) -> str:
    def value(tag: str, pointer: str, *more: str) -> str:
        return f"stoker::Value::of({', '.join([f'stoker::Value::k{tag}', pointer, *more])})"

    pointee, pointer = _class_of(kind), f"&{name}" if kind.endswith("&") else name
    if kind in _ARRAYS:
        return value(kind, name, f"static_cast<int64_t>({name}Length)")
    if kind in ("float", "double", "Dims", "DimsHW", "Weights"):
        return f"stoker::Value::of({f'static_cast<double>({name})' if kind == 'float' else name})"
    if kind == "Permutation":
        return value("Int32s", f"{name}.order", "Dims::MAX_DIMS")
    if kind == "Text":
        return value(kind, name)
    if pointee in remote:
        return value("Object", f"static_cast<stoker::Remote const *>({pointer})")
    if pointee in CALLBACKS:
        return value("Callback", pointer, "0", f'"{pointee}"')
    if pointee in ("IPluginV2", "IPluginV3"):
        return value(pointee[1:], pointer)
    integer = f"static_cast<int64_t>({name})"
    if kind == "size_t":  # Programs ask for no limit with the greatest size.
        integer = f"({name} > INT64_MAX ? INT64_MAX : {integer})"
    if isinstance(getattr(trt, kind, None), enum.EnumMeta):
        return value("Enum", "nullptr", integer, f'"{kind}"')
    return value("Bool" if kind == "bool" else "Integer", "nullptr", integer)


def _reading(kind: str, remote: set[str]) -> str:
    if kind in _READINGS:
        return _READINGS[kind]
    if not kind.endswith(("*", "&")):
        return f"return static_cast<{_spelled(kind)}>({{}}.integer)"
    how = "object" if _class_of(kind) in remote else "address"
    return f"return {'*' * kind.endswith('&')}{{}}.{how}<{_class_of(kind)}>()"
