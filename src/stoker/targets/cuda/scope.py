"""Sizes and scalars as Triton expressions on blocks."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sequence

from stoker.ir import sizes
from stoker.ir.dtypes import BOOL, FLOAT32, INT32, DType
from stoker.ir.sizes import Atom, Expr, Operation, Size, Symbol
from stoker.loops import scalars
from stoker.loops.buffers import Buffer
from stoker.loops.nests import Store
from stoker.loops.scalars import Accumulator, Apply, Checked, Literal, Load, Lookup, Position, Scalar
from stoker.targets.cuda.gpus import GpuModel
from stoker.targets.cuda.operations import (
    gelu_argument,
    may_cancel,
    quantization_of,
    silu_argument,
    spell_cast,
    spell_literal,
    spell_operation,
    type_name,
    unclamped,
)
from stoker.targets.cuda.parameters import Parameters
from stoker.targets.cuda.source import Block, Term

_EXTREMES = {"min": "tl.minimum({}, {})", "max": "tl.maximum({}, {})"}


class Scope:
    """A place in a function, and what each axis is there.

    `bind` gives an axis a scalar or a block of positions; all blocks must have one rank and broadcast together. Each
    value then spans only the axes that it depends on, so a bias is loaded as one row, and is masked by that axis alone.
    """

    def __init__(self, block: Block, parameters: Parameters, gpu: GpuModel) -> None:
        self.block, self.parameters, self.gpu = block, parameters, gpu
        self.approximable: frozenset[Scalar] = frozenset()
        """What may be computed by cheaper approximations; see `approximable_parts`."""
        self.streamed: frozenset[Buffer] = frozenset()
        """What is read once, and should leave the cache before anything else does."""
        self.accumulator: Term | None = None
        self._positions: dict[Symbol, Term] = {}
        self._masks: dict[Symbol, Term] = {}
        self._formulas: dict[Symbol, Size] = {}
        self._given: dict[Scalar, Term] = {}
        self._scalars: dict[Scalar, Term] = {}

    # Structure

    def bind(self, axis: Symbol, text: str, *, in_range: bool = False) -> None:
        """Unless the positions are all `in_range`, those at or beyond the axis's extent touch no memory."""
        self._positions[axis] = position = Term(text, frozenset({axis}))
        if not in_range:
            self._masks[axis] = self.emit("{} < {}", position, self.size(scalars.extent_of(axis)))

    def give(self, scalar: Scalar, term: Term) -> None:
        """Supply a scalar that the caller has computed, such as a reduction."""
        self._given[scalar] = self._scalars[scalar] = term

    def where(self, formulas: Mapping[Symbol, Size]) -> Scope:
        """The same place, with more axes defined: each as a number, or a formula of axes that are bound."""
        scope = copy.copy(self)
        scope._positions, scope._masks = dict(self._positions), dict(self._masks)
        scope._formulas = {**self._formulas, **formulas}
        scope._given, scope._scalars = dict(self._given), dict(self._given)
        return scope

    def nested(self, heading: str) -> Scope:
        """The inside of a loop or a branch."""
        scope = self.where({})
        scope.block = self.block.nested(heading)
        return scope

    def emit(self, template: str, *operands: Term) -> Term:
        return Term(self.block.value(template.format(*operands)), frozenset().union(*(x.axes for x in operands)))

    def mask(self, axes: Iterable[Symbol], *conditions: Term | None) -> Term | None:
        """Where these axes are in range and the conditions hold; None if that is everywhere."""
        axes = set(axes)
        parts = [*(mask for axis, mask in self._masks.items() if axis in axes), *filter(None, conditions)]
        return self._fold("{} & {}", parts) if parts else None

    def _fold(self, template: str, terms: list[Term]) -> Term:
        result, *others = sorted(terms, key=lambda term: len(term.axes))
        for term in others:
            result = self.emit(template, result, term)
        return result

    # Sizes

    def size(self, size: Size) -> Term:
        """An integer of the kernel's index type, or a plain number."""
        return self._size(sizes.substitute(size, self._formulas))

    def condition(self, size: Size) -> Term:
        return self._condition(sizes.substitute(size, self._formulas))

    def _is_local(self, symbols: frozenset[Symbol]) -> bool:
        return any(symbol in self._positions or isinstance(symbol, Lookup) for symbol in symbols)

    def _size(self, size: Size) -> Term:
        if not isinstance(size, Expr) or not self._is_local(size.symbols):
            return Term(self.parameters.size(size))
        # The host multiplies out whatever does not vary within the kernel.
        factors: dict[tuple[Atom, ...], Size] = {}
        for monomial, coefficient in size.terms:
            local = tuple(atom for atom in monomial if self._is_local(atom.symbols))
            factor = sizes.product(atom.size for atom in monomial if atom not in local) * coefficient
            factors[local] = factors.get(local, 0) + factor
        products = [
            [*map(self._atom, local), *([] if local and factor == 1 else [self._size(factor)])]
            for local, factor in factors.items()
        ]
        return self._fold("{} + {}", [self._fold("{} * {}", product) for product in products])

    def _atom(self, atom: Atom) -> Term:
        if isinstance(atom, Lookup):
            return self.emit(f"{{}}.to({self.parameters.index_type})", self.scalar(atom.scalar))
        if isinstance(atom, Symbol):
            return self._positions[atom]
        assert isinstance(atom, Operation)
        if atom.op in ("<", "=="):
            return self.emit(f"{{}}.to({self.parameters.index_type})", self._condition(atom.size))
        if atom.op == "select":
            condition, *choices = atom.operands
            return self.emit("tl.where({}, {}, {})", self._condition(condition), *map(self._typed, choices))
        if atom.op == "group":
            return self._size(atom.operands[0])
        if atom.op in _EXTREMES:
            return self.emit(_EXTREMES[atom.op], *map(self._size, atom.operands))
        if all(sizes.at_most(0, operand) for operand in atom.operands):
            return self.emit(f"{{}} {atom.op} {{}}", *map(self._size, atom.operands))
        function = "floor_divide" if atom.op == "//" else "floor_remainder"
        return self.emit(f"{function}({{}}, {{}})", *map(self._typed, atom.operands))

    def _typed(self, size: Size) -> Term:
        if isinstance(size, int):
            return self.emit(f"tl.full((), {size}, {self.parameters.index_type})")
        return self._size(size)

    def _condition(self, size: Size) -> Term:
        if not isinstance(size, Expr):
            return self.emit(f"tl.full((), {bool(size)}, tl.int1)")
        (monomial, _), *others = size.terms
        if others or not self._is_local(size.symbols):
            return self.emit("{} != 0", self._size(size))
        return self._fold("{} & {}", [self._test(atom) for atom in monomial])

    def _test(self, atom: Atom) -> Term:
        if not (isinstance(atom, Operation) and atom.op in ("<", "==") and self._is_local(atom.symbols)):
            return self.emit("{} != 0", self._size(atom.size))
        left, right = atom.operands
        if atom.op == "<" and isinstance(left, int):
            # Triton sees that a whole vector passes `x >= 8` together, but not `7 < x`.
            return self.emit(f"{{}} >= {left + 1}", self._size(right))
        return self.emit(f"{{}} {atom.op} {{}}", self._size(left), self._size(right))

    # Scalars

    def scalar(self, root: Scalar) -> Term:
        pending = [root]
        while pending:
            scalar = pending[-1]
            if scalar in self._scalars:
                pending.pop()
            elif quantization := quantization_of(scalar):
                self._scalars[scalar] = self._quantized(*quantization, scalar.dtype)
            elif missing := [operand for operand in scalar.operands if operand not in self._scalars]:
                pending += reversed(missing)
                if isinstance(scalar, Apply) and scalar.op == "to_float8":
                    self._before_rounding(scalar)
            else:
                self._scalars[scalar] = self._render(scalar)
        return self._scalars[root]

    def _quantized(self, x: Scalar, shift: int, dtype: DType) -> Term:
        self._before_rounding(x)
        if self.gpu.has_packed_conversion and (inner := unclamped(x, shift, dtype)):
            shifted = f"shifted_integer({{}}, {shift})" if shift else "{}"
            return self.emit(f"saturated_{dtype.name}({shifted})", self.scalar(inner))
        return self.emit(f"(nearest_small_integer({{}}) + {shift}).to({type_name(dtype)})", self.scalar(x))

    def _before_rounding(self, x: Scalar) -> None:
        """What is about to keep eight bits needs no exact erf. An epilogue's GELU or SiLU is as rough as in FP16."""
        parts = list(scalars.walk([x]))
        is_rough = self.gpu.has_fast_tanh and any(isinstance(part, Accumulator) for part in parts)
        for part in (each for each in parts if isinstance(each, Apply) and each not in self._scalars):
            if (part.op, part.dtype) == ("erf", FLOAT32):
                self._scalars[part] = self.emit("close_erf({})", self.scalar(part.arguments[0]))
            elif is_rough and part.op == "mul" and (inner := gelu_argument(part)):
                self._scalars[part] = self.emit("fast_gelu({})", self.scalar(inner))
            elif is_rough and part.op == "mul" and (inner := silu_argument(part)):
                self._scalars[part] = self.emit("fast_silu({})", self.scalar(inner))

    def _render(self, scalar: Scalar) -> Term:
        operands = [self._scalars[operand] for operand in scalar.operands]
        match scalar:
            case Literal():
                return self.emit(spell_literal(scalar))
            case Position():
                return self._position(scalar)
            case Load():
                return self._load(scalar)
            case Apply(op="cast" | "bitcast"):
                return self.emit(spell_cast(scalar), *operands)
            case Apply(op="mul") if (
                scalar in self.approximable and self.gpu.has_fast_tanh and (x := silu_argument(scalar))
            ):
                return self.emit("fast_silu({})", self._scalars[x])
            case Apply(op="mul") if (
                scalar in self.approximable and self.gpu.has_fast_tanh and (x := gelu_argument(scalar))
            ):
                return self.emit("fast_gelu({})", self._scalars[x])
            case Apply(op="xor", arguments=(Apply(op="and") as masked, _)) if scalar.dtype == INT32:
                return self.emit("and_xor({}, {}, {})", *(self._scalars[x] for x in masked.arguments), operands[1])
            case Apply() if scalar not in self.approximable and may_cancel(scalar):
                factors = ([self._scalars[x] for x in product.operands] for product in scalar.arguments)
                products = (self.emit("rounded_product({}, {})", *pair) for pair in factors)
                return self.emit(spell_operation(scalar.op, FLOAT32), *products)
            case Apply():
                approximate_on = self.gpu if scalar in self.approximable else None
                return self.emit(spell_operation(scalar.op, scalar.arguments[-1].dtype, approximate_on), *operands)
            case Checked():
                value, condition = operands
                failed = self.mask(condition.axes, self.emit("~{}", condition))
                self._write(Term(self.parameters.status()), Term(self.parameters.fault(scalar.fault)), failed)
                return value
        assert isinstance(scalar, Accumulator) and self.accumulator, f"nothing supplies a {type(scalar).__name__}"
        return self.accumulator

    def _position(self, position: Position) -> Term:
        size = sizes.substitute(position.size, self._formulas)
        if isinstance(size, int):
            return self.scalar(scalars.literal(size, position.dtype))
        if position.dtype == BOOL:
            return self._condition(size)
        term = self._size(size) if self._is_local(size.symbols) else Term(self.parameters.size(size, wide=True))
        return self.emit(f"{{}}.to({type_name(position.dtype)})", term)

    def _address(self, access: Load | Store) -> Term:
        return self.emit("{} + {}", Term(self.parameters.pointer(access.buffer)), self.size(access.offset))

    def _load(self, load: Load) -> Term:
        condition = sizes.substitute(load.mask, self._formulas)
        if condition == 0:
            return self.scalar(scalars.literal(0, load.dtype))
        address = self._address(load)
        allowed = None if condition == 1 else self._condition(condition)
        mask = self.mask(address.axes | (allowed.axes if allowed else frozenset()), allowed)
        policy = ", eviction_policy='evict_first'" * (load.buffer in self.streamed)
        if mask is None:
            loaded = self.emit(f"tl.load({{}}{policy})", address)
        else:
            loaded = self.emit(f"tl.load({{}}, {{}}, 0{policy})", self.spread(address, mask), mask)
        return self.emit("{} != 0", loaded) if load.dtype == BOOL else loaded

    def prefetch(self, load: Load) -> None:
        """Asks for its lines to be brought into L2. That is a hint, which faults at no address."""
        address = self._address(load)
        mask = self.mask(address.axes)
        self.block.line(f"prefetch_lines({address}, {mask or f'{address}.to(tl.int64) != 0'})")

    def store(self, store: Store, only: Term | None = None) -> None:
        """Do a store, at the positions that are in range and where `only` holds."""
        condition = sizes.substitute(store.mask, self._formulas)
        if condition == 0:
            return
        value = self.scalar(store.value)
        if store.value.dtype == BOOL:
            value = self.emit("{}.to(tl.uint8)", value)
        address = self._address(store)
        self._write(
            address, value, self.mask(self._masks, only, None if condition == 1 else self._condition(condition))
        )

    def store_all(self, stores: Sequence[Store]) -> None:
        # Loads that followed a store could not be issued early.
        for store in stores:
            self.scalar(store.value)
        for store in stores:
            self.store(store)

    def _write(self, address: Term, value: Term, mask: Term | None) -> None:
        rest = [value, mask] if mask else [value]
        for term in rest:
            address = self.spread(address, term)
        self.block.line(f"tl.store({address}, {', '.join(map(str, rest))})")

    def spread(self, term: Term, other: Term) -> Term:
        """The term, broadcast along the other's axes too."""
        return term if other.axes <= term.axes else self.emit("tl.broadcast({}, {})[0]", term, other)
