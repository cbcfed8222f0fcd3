"""The types of a model's inputs, and which of their free axes are one and the same.

Exporters give one name to dimensions that differ, so each axis starts with a symbol of its own. Axes of one name are
merged only when the graph turns out to need them equal. Attention is matched by how its sizes are spelt, so in a model
that has it, broadcasting one against the other is need enough.
"""

from __future__ import annotations

import collections
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import onnx_ir

from stoker.errors import OptionError, UnsupportedError
from stoker.ir import sizes
from stoker.ir.graph import TensorType
from stoker.ir.sizes import LARGEST, Size, Symbol
from stoker.ir.trace import current
from stoker.onnx.tensors import dtype_of
from stoker.samples import covers_past

Ranges: TypeAlias = Mapping[str, tuple[Sequence[int], Sequence[int]]]
"""The least and the greatest shape of some inputs."""

_PLACEHOLDER_NAMES = frozenset({"", "?", "-1", "None", "*"})
# Around attention every merge restarts the import, so a name that has proved true this often is believed everywhere.
_MERGES_BEFORE_TRUST = 3
_MOST_COMPARED_AXES = 16
_PRODUCTS = ("MatMul", "Gemm", "Conv", "Einsum", "Attention")
_MOST_NODES_AFTER_SOFTMAX = 4


def graph_inputs(graph: onnx_ir.Graph) -> list[onnx_ir.Value]:
    """The inputs that a run must be given. An initializer that is listed as one is a constant."""
    return [value for value in graph.inputs if value.const_value is None]


def declared_shape(value: onnx_ir.Value) -> list[int | str | None] | None:
    """Each axis as its length, its name, or None."""
    if value.shape is None:
        return None
    return [
        (axis if axis >= 0 else None)
        if isinstance(axis, int)
        else (None if axis.value in _PLACEHOLDER_NAMES else axis.value)
        for axis in value.shape
    ]


def keeps_spelling(symbol: Symbol) -> bool:
    """Whether this is an input's axis in a model with matrix products, whose fast kernels need plainly spelt sizes."""
    return current().knows((keeps_spelling, symbol))


def _is_product(node: onnx_ir.Node) -> bool:
    return any(word in node.op_type for word in _PRODUCTS)


def _is_attention(node: onnx_ir.Node) -> bool:
    followers = {node} if node.op_type == "Softmax" else set()
    for _ in range(_MOST_NODES_AFTER_SOFTMAX):
        followers |= {user for each in followers for value in each.outputs for user in value.consumers()}
    return "Attention" in node.op_type or any(map(_is_product, followers))


def _sums_beside(symbol: Symbol, condition: Size, may_be_longer: bool) -> Iterator[Size]:
    """The sums in a condition of two other symbols, or of one and a constant."""
    operations = [atom for atom in sizes.atoms_under([condition]) if isinstance(atom, sizes.Operation)]
    if may_be_longer and any(atom.op == "min" and symbol.size in atom.operands for atom in operations):
        return
    for other in dict.fromkeys(operand for atom in operations for operand in atom.operands):
        parts = sizes.symbols_of([other])
        is_plain = isinstance(other - sizes.total(part.size for part in parts), int)
        if is_plain and symbol not in parts and len(sizes.terms_of(other)) == 2:
            yield other


@dataclass(eq=False)
class _Axis:
    symbol: Symbol
    shared_name: str | None


class InputTypes:
    def __init__(self, model: onnx_ir.Model, ranges: Ranges) -> None:
        graph = model.graph
        bodies: list[onnx_ir.Graph | onnx_ir.Function] = [graph, *model.functions.values()]
        nodes = [node for body in bodies for node in onnx_ir.traversal.RecursiveGraphIterator(body)]
        self.has_attention, self._has_products = any(map(_is_attention, nodes)), any(map(_is_product, nodes))
        inputs = {value.name or "": value for value in graph_inputs(graph)}
        for name in ranges.keys() - inputs.keys():
            raise OptionError(
                f"a shape is given for '{name}', which is not an input. The inputs are {', '.join(map(repr, inputs))}."
            )
        shapes = [declared_shape(value) or [] for value in inputs.values()]
        self._untrusted = {axis for shape in shapes for axis in shape if shape.count(axis) > 1}
        self._ranges = ranges
        self._shapes: dict[onnx_ir.Value, list[int | _Axis]] = {}
        self._axes: dict[Symbol, list[_Axis]] = {}
        self._owners: dict[Symbol, _Axis] = {}
        """An axis that has, or once had, each symbol."""
        self._merges: collections.Counter[str] = collections.Counter()
        self._fixed: dict[_Axis, int] = {}
        self._sums: dict[onnx_ir.Value, tuple[list[_Axis], int]] = {}
        """For a decoder's mask: the axes, and the constant, that add up to its length."""

    def type_of(self, value: onnx_ir.Value) -> TensorType:
        kind = value.type.elem_type if isinstance(value.type, onnx_ir.OptionalType) else value.type
        if not isinstance(kind, onnx_ir.TensorType):
            raise UnsupportedError("an engine's inputs must be tensors with an element type")
        if value not in self._shapes:
            self._shapes[value] = self._shape_of(value)
        for axis in self._shapes[value]:
            if self._has_products and isinstance(axis, _Axis):
                current().once((keeps_spelling, axis.symbol), tuple)
        shape = (axis if isinstance(axis, int) else axis.symbol.size for axis in self._shapes[value])
        return TensorType(dtype_of(kind.dtype), tuple(shape))

    def _shape_of(self, value: onnx_ir.Value) -> list[int | _Axis]:
        name, declared = value.name or "", declared_shape(value)
        if name in self._ranges:
            least, greatest = self._ranges[name]
        elif declared is None:
            raise UnsupportedError(f"it declares no rank; give it one with --shape {name}=MIN/OPT/MAX")
        else:
            least = [axis if isinstance(axis, int) else 0 for axis in declared]
            greatest = [axis if isinstance(axis, int) else LARGEST for axis in declared]
        declared = [None] * len(least) if declared is None else declared
        for given in (least, greatest):
            if len(given) != len(declared) or any(
                isinstance(axis, int) and axis != extent for axis, extent in zip(declared, given, strict=True)
            ):
                raise OptionError(
                    f"the shape {list(given)} does not fit the input '{name}', which the model declares as "
                    f"[{', '.join('?' if axis is None else str(axis) for axis in declared)}]."
                )
        shape: list[int | _Axis] = []
        for position, (axis, low, high) in enumerate(zip(declared, least, greatest, strict=True)):
            if low == high:
                shape.append(int(low))
                continue
            label = axis if isinstance(axis, str) else None
            symbol = Symbol(label or f"{name}_{position}", int(low), int(high))
            free = _Axis(symbol, None if label in self._untrusted else label)
            self._axes[symbol], self._owners[symbol] = [free], free
            shape.append(free)
        return shape

    def merge_for(self, condition: Size) -> bool:
        """Merge the axes of one name whose equality is all that a condition asks of them. Says whether any were."""
        involved = sizes.symbols_of([condition])
        if len(involved) > _MOST_COMPARED_AXES and not self.has_attention:
            return False
        merged_since = (symbol for symbol in involved if symbol in self._owners and symbol not in self._axes)
        condition = sizes.substitute(condition, {symbol: self._owners[symbol].symbol.size for symbol in merged_since})
        groups = collections.defaultdict(list)
        for symbol in sorted(sizes.symbols_of([condition]) & self._axes.keys(), key=lambda symbol: symbol.serial):
            if (name := self._axes[symbol][0].shared_name) is not None:
                groups[name].append(symbol)
        met = {name: group for name, group in groups.items() if len(group) > 1}
        if not met:
            return False
        joined = {symbol: group[0].size for group in met.values() for symbol in group}

        def holds_for_any(group: list[Symbol], values: Mapping[Symbol, Size]) -> bool:
            rest = sizes.substitute(condition, values)
            return rest != 0 and group[0] not in sizes.symbols_of([rest])

        merged = False
        for name, group in met.items():
            if holds_for_any(group, joined):
                may_be_one = [] if self.has_attention else [symbol for symbol in group if symbol.low <= 1]
                broadcast = [symbol for symbol in may_be_one if holds_for_any(group, joined | {symbol: 1})]
                merged |= self._merge(name, [symbol for symbol in group if symbol not in broadcast])
        return merged

    def trust_names(self) -> bool:
        """Merge axes by name, though a cache's length only with other caches'. Says whether any were merged."""
        groups = collections.defaultdict(list)
        for value, shape in self._shapes.items():
            for position, axis in enumerate(shape):
                if isinstance(axis, _Axis) and axis.shared_name:
                    groups[axis.shared_name, position and (value.name or "").startswith("past")].append(axis)
        merged = [self._merge(name, [*{axis.symbol: None for axis in axes}]) for (name, _), axes in groups.items()]
        return any(merged)

    def find_sum(self, condition: Size, *, may_be_longer: bool) -> bool:
        """Note a mask whose length a condition wants to be the past's plus the new tokens'. Says whether it did.

        A model that slices its mask to that length takes one that `may_be_longer` too.
        """
        involved = sizes.symbols_of([condition])
        for value, shape in self._shapes.items():
            last = shape[-1] if shape and value not in self._sums else 0
            if isinstance(last, _Axis) and last.symbol in involved and covers_past(value.name or "", last.symbol.name):
                for total in _sums_beside(last.symbol, condition, may_be_longer):
                    parts, rest = sizes.symbols_of([total]), sizes.substitute(condition, {last.symbol: total})
                    if parts <= self._owners.keys() and rest != 0 and not parts <= sizes.symbols_of([rest]):
                        constant = sizes.evaluate(total, dict.fromkeys(parts, 0))
                        self._sums[value] = [self._owners[symbol] for symbol in parts], constant
                        return True
        return False

    def note_fixed(self, condition: Size, state: Collection[str]) -> None:
        """Note each free axis of the state that a condition fixes, as genai's exports do with the size of a head."""
        for atom in sizes.operations_in(condition):
            number, other = sorted((*atom.operands, 0, 0)[:2], key=lambda size: not isinstance(size, int))
            symbol = sizes.as_symbol(other)
            if atom.op == "==" and isinstance(number, int) and symbol in self._axes and symbol is not None:
                owners = [x for x, shape in self._shapes.items() if any(axis in shape for axis in self._axes[symbol])]
                if all(x.name in state for x in owners) and sizes.substitute(condition, {symbol: number + 1}) == 0:
                    self._fixed.update(dict.fromkeys(self._axes[symbol], number))

    def fix_noted(self) -> bool:
        """Says whether there were any."""
        fixed, self._fixed = self._fixed, {}
        for shape in self._shapes.values():
            shape[:] = [fixed.get(axis, axis) if isinstance(axis, _Axis) else axis for axis in shape]
        return bool(fixed)

    def sums(self) -> dict[onnx_ir.Value, Size]:
        return {x: sizes.total(axis.symbol.size for axis in axes) + rest for x, (axes, rest) in self._sums.items()}

    def _merge(self, name: str, group: list[Symbol]) -> bool:
        if len(group) < 2:
            return False
        self._merges[name] += 1
        if self.has_attention and self._merges[name] >= _MERGES_BEFORE_TRUST:
            group = [symbol for symbol, axes in self._axes.items() if axes[0].shared_name == name]
        low, high = max(symbol.low for symbol in group), min(symbol.high for symbol in group)
        if low > high:
            return False
        self._replace(group, Symbol(name, low, high))
        return True

    def rule_out_zero(self, extents: Sequence[Size]) -> bool:
        """Start at 1 each axis that would, by being empty, leave one of `extents` empty. Says whether any did."""
        emptying = {
            symbol
            for extent in extents
            for symbol in sizes.symbols_of([extent]) & self._axes.keys()
            if symbol.low == 0 and sizes.substitute(extent, {symbol: 0}) == 0
        }
        for symbol in sorted(emptying, key=lambda symbol: symbol.serial):
            self._replace([symbol], Symbol(symbol.name, 1, symbol.high))
        return bool(emptying)

    def _replace(self, old: Sequence[Symbol], new: Symbol) -> None:
        self._axes[new] = [axis for symbol in old for axis in self._axes.pop(symbol)]
        self._owners[new] = self._axes[new][0]
        for axis in self._axes[new]:
            axis.symbol = new
