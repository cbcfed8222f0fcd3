"""The C++ building classes. Layers, their settings and the calls that add them are read off the Python API."""

from __future__ import annotations

import enum
import inspect
import re
import typing
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import stoker.tensorrt as trt
from stoker.tensorrt.layer import LAYER_CLASSES, Alias, Setting

from .adapters import Builder, Profile
from .declarations import CHECKED, DECLARATIONS, INTEGER_TYPES, SETTING_NAMES

PARSER_CLASSES = ("IParserError", "IParser")

_NAMES = {
    Builder: "IBuilder",
    Profile: "IOptimizationProfile",
    trt.OnnxParser: "IParser",
    trt.ParserError: "IParserError",
}
_TYPES: dict[Any, str] = {
    bool: "bool",
    int: "int64_t",
    float: "float",
    str: "Text",
    Any: "Weights",
    Iterable[int]: "Dims",
    Iterable[trt.ITensor]: "Tensors",
    trt.ITensor: "ITensor&",
}
_FORWARDED = re.compile(r"(.+) (\w+)\((.*)\)( const)?(?: = ([\w.]+))?")
_PROPERTY = re.compile(r"(.+) (\w+) = ([\w.]+)")


@dataclass(frozen=True)
class Method:
    """A call that goes to a Python `member`. Each parameter is a type and a name."""

    result: str
    name: str
    parameters: tuple[tuple[str, str], ...]
    member: str
    is_const: bool = False


@dataclass(frozen=True)
class Class:
    name: str
    base: str
    python: type
    methods: tuple[Method, ...]
    verbatim: tuple[str, ...]


def cpp_class_name(kind: type) -> str:
    return _NAMES.get(kind, kind.__name__)


def classes() -> list[Class]:
    """Each after its base."""
    layers = (base for kind in LAYER_CLASSES.values() for base in reversed(kind.__mro__) if _is_public_layer(base))
    constructs = trt.ILoop, trt.IIfConditional, trt.IAttention
    owned = trt.INetworkDefinition, trt.ITimingCache, trt.IBuilderConfig, *_NAMES
    return list(map(_described, dict.fromkeys([trt.ITensor, *layers, *constructs, *owned])))


def _is_public_layer(kind: type) -> bool:
    return issubclass(kind, trt.ILayer) and not kind.__name__.startswith("_")


def _described(kind: type) -> Class:
    name = cpp_class_name(kind)
    lines = [" ".join(line.split()) for line in DECLARATIONS.get(name, "").strip().splitlines()]
    verbatim = [line for line in lines if line.endswith("}") or line.startswith("STOKER_")]
    methods = [method for line in lines if line not in verbatim for method in _declared(line)]
    base = next(filter(_is_public_layer, kind.__mro__[1:]), None)
    inherited = base.__mro__ if base else ()
    members = {
        key: value for each in reversed(kind.__mro__) if each not in inherited for key, value in vars(each).items()
    }
    taken = {method.member for method in methods} | {"op0", "op1", "add_plugin", "add_plugin_v2", "add_plugin_v3"}
    for member, value in members.items():
        if member in taken:
            continue
        if isinstance(value, Setting | Alias):
            methods += _accessors(_setting_type(member, value), _setting_name(name, member), member)
        elif member.startswith("add_") and kind in (trt.INetworkDefinition, trt.ILoop):
            methods += _adders(member, value)
    return Class(name, base.__name__ if base else "stoker::Remote", kind, tuple(methods), tuple(verbatim))


def _declared(line: str) -> list[Method]:
    if found := _PROPERTY.fullmatch(line) if "(" not in line else None:
        return _accessors(*found.groups())
    found = _FORWARDED.fullmatch(line)
    assert found, line
    result, name, listed, const, member = found.groups()
    parameters = tuple((kind, label) for kind, _, label in (x.rpartition(" ") for x in listed.split(", ") if x))
    return [Method(result, name, parameters, member or re.sub("[A-Z]", r"_\g<0>", name).lower(), bool(const))]


def _accessors(kind: str, name: str, member: str) -> list[Method]:
    setter = Method("bool" if name in CHECKED else "void", f"set{name}", ((kind, "value"),), member)
    return [Method(kind.replace("&", "*"), f"get{name}", (), member, True), setter]


def _camel(name: str) -> str:
    return "".join(word.capitalize() for word in re.sub("^num_", "nb_", name).split("_"))


def _setting_name(owner: str, member: str) -> str:
    return SETTING_NAMES.get(f"{owner}.{member}") or SETTING_NAMES.get(member) or _camel(member)


def _setting_type(member: str, setting: Setting | Alias) -> str:
    if isinstance(setting, Alias):
        return "Dims" if member.endswith("_nd") else "DimsHW"
    kind: Any = setting._convert if setting.default is None else type(setting.default)
    return INTEGER_TYPES.get(member, "int32_t") if kind is int else _TYPES.get(kind) or kind.__name__


def _parameter_type(annotation: Any) -> str:
    if type(None) in typing.get_args(annotation):
        annotation, _ = typing.get_args(annotation)
    return annotation.__name__ if isinstance(annotation, enum.EnumMeta) else _TYPES[annotation]


def _adders(member: str, function: Any) -> Iterator[Method]:
    """One for each number of optional arguments. `add_pooling_nd` adds an `IPoolingLayer`, and is `addPoolingNd`."""
    hints, parameters = typing.get_type_hints(function), list(inspect.signature(function).parameters.values())[1:]
    stems = {kind.__name__[1:].removesuffix("Layer"): kind.__name__ for kind in LAYER_CLASSES.values()}
    stems |= {kind.__name__[1:]: kind.__name__ for kind in (trt.ILoop, trt.IIfConditional, trt.IAttention)}
    wanted = member.removeprefix("add_").replace("_", "")
    stem, suffix = next((x, end) for end in ("", "Nd", "V2") for x in stems if (x + end).lower() == wanted)
    is_flat = function.__name__ == f"{member}_nd"  # Another name for the call that takes any rank.
    types = ["DimsHW" if is_flat and x == "Dims" else x for x in (_parameter_type(hints[p.name]) for p in parameters)]
    listed = tuple(zip(types, (each.name for each in parameters), strict=True))
    for count in range(sum(each.default is each.empty for each in parameters), len(parameters) + 1):
        yield Method(f"{stems[stem]}*", f"add{stem}{suffix}", listed[:count], member)
