"""Rendering scalar expressions and stores, one vector of lanes at a time. Nests and templates' epilogues share it."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence

from stoker.ir.dtypes import BFLOAT16, FLOAT32, INT8, UINT8
from stoker.ir.dtypes import BOOL as BOOLEAN
from stoker.ir.sizes import Size, Symbol
from stoker.loops import scalars
from stoker.loops.buffers import Buffer
from stoker.loops.kernels import Status
from stoker.loops.nests import Store
from stoker.loops.scalars import Accumulator, Apply, Checked, Gate, Literal, Load, Lookup, Position, Reduction, Scalar
from stoker.native import I32, I64, Operand, Value
from stoker.native.sizes import SizeRenderer, narrowest_type
from stoker.targets.cpu import access, operations
from stoker.targets.cpu.elements import from_memory, memory_type, register_type, rounded_to_memory, sums_to_memory
from stoker.targets.cpu.kernel import KernelWriter
from stoker.targets.cpu.quantizing import to_byte


class Scope:
    """A place in a kernel where some axes have values. Any other symbol becomes an argument of the kernel.

    A template's epilogue for a vector of columns is

        Scope(writer).at({m: row, n: column}, along=n, lanes=8, mask=inside, accumulator=total).store(stores)

    A scope remembers what it has computed, and passes that on to the scopes made from it. To load a bias once for
    several rows, bind the column first, call `hoist(roots_of(stores), {m})`, and then bind each row.
    """

    def __init__(self, writer: KernelWriter) -> None:
        self.writer = writer
        self.f = writer.f
        self.along: Symbol | None = None
        self.lanes = 1
        self._mask: Value | None = None
        self._accumulator: Value | None = None
        self._axes: dict[Symbol, Value] = {}
        self._known: dict[Scalar, Value] = {}
        self._start_sizes()

    def _start_sizes(self) -> None:
        self._in_first_lane = SizeRenderer(self.f, self._symbol, self.writer.argument)
        self._in_all_lanes = SizeRenderer(self.f, self._symbol_in_lanes, self.writer.argument)

    def at(
        self,
        axes: Mapping[Symbol, Operand],
        *,
        along: Symbol | None = None,
        lanes: int = 1,
        mask: Value | None = None,
        accumulator: Value | None = None,
    ) -> Scope:
        """A scope in which further axes have values; all must be in range.

        The axis `along` counts up from its value across `lanes` lanes, of which only those in `mask` need be in range.
        """
        inner = object.__new__(type(self))
        vars(inner).update(vars(self))
        inner._axes = self._axes | {axis: self.f.value(value, I64) for axis, value in axes.items()}
        rebound = self._axes.keys() & axes.keys()
        known = self._known
        inner._known = (
            {part: known[part] for part in known if part.symbols.isdisjoint(rebound)} if rebound else known.copy()
        )
        if along is not None and lanes > 1:
            inner.along, inner.lanes, inner._mask = along, lanes, mask
        elif self.along in rebound:
            inner.along, inner.lanes, inner._mask = None, 1, None
        if accumulator is not None:
            inner._accumulator = accumulator
        inner._start_sizes()
        return inner

    def size(self, size: Size) -> Value:
        """A size or an offset as I64, in the first lane."""
        return self._in_first_lane(size)

    def value(self, scalar: Scalar) -> Value:
        """In its register type: a vector if it varies across the lanes, and otherwise a scalar."""
        if scalar not in self._known:
            self._known[scalar] = self._compute(scalar)
        return self._known[scalar]

    def hoist(self, roots: Iterable[Scalar], pending: Collection[Symbol], written: Collection[Buffer] = ()) -> None:
        """Computes now the parts of `roots` that depend on no `pending` axis and read no `written` buffer."""
        seen: set[Scalar] = set()
        stack = list(roots)[::-1]
        while stack:
            part = stack.pop()
            if part in seen or part in self._known:
                continue
            seen.add(part)
            if part.symbols.isdisjoint(pending) and not self._must_wait(part, written):
                self.value(part)
            elif not isinstance(part, Reduction):
                stack += part.inputs[::-1]

    def _must_wait(self, scalar: Scalar, written: Collection[Buffer]) -> bool:
        return any(
            isinstance(part, Accumulator) or (isinstance(part, Load) and part.buffer in written)
            for part in scalars.walk([scalar])
        )

    def store(self, stores: Sequence[Store]) -> None:
        """Computes everything before it writes anything, so a store may replace what another one reads."""
        machine = self.writer.machine
        ready = []
        for item in stores:
            value = self._stored(item.value)
            lanes = self._locate(item.buffer, item.offset, self.lanes)
            ready.append((value.splat(self.lanes), lanes, self._condition(item.mask, with_tail=True)))
        for value, lanes, mask in ready:
            access.store(self.f, machine, value, lanes, mask)

    def _stored(self, scalar: Scalar) -> Value:
        machine = self.writer.machine
        match scalar:
            case Apply(op="cast", arguments=(x,)) if (x.dtype, scalar.dtype) == (FLOAT32, BFLOAT16):
                if self._accumulator is not None:
                    return sums_to_memory(self.f, machine, self.value(x), BFLOAT16)
        return rounded_to_memory(self.f, machine, self.value(scalar), scalar.dtype)

    def _reduce(self, reduction: Reduction) -> Value:
        raise AssertionError("only a nest has reductions")

    def _compute(self, scalar: Scalar) -> Value:
        f, of = self.f, register_type(scalar.dtype)
        match scalar:
            case Literal():
                return f.constant(scalar.value, of)
            case Position(size=size) if scalar.dtype == BOOLEAN:
                return self._in_all_lanes.condition(size)
            case Position(size=size):
                return self._in_all_lanes(size, I64 if of.bits == 64 else narrowest_type(size)).cast(of)
            case Load():
                return from_memory(f, self.writer.machine, self._load(scalar), scalar.dtype)
            case Apply(op="cast", arguments=(x,)) if x.dtype == FLOAT32 and scalar.dtype in (INT8, UINT8):
                of_sums = self._accumulator is not None
                return to_byte(f, self.writer.machine, self.value, x, scalar.dtype, of_sums=of_sums)
            case Apply(op="cast", arguments=(Accumulator(),)) if scalar.dtype == FLOAT32:
                return self._sums(scalar.operands[0]).cast(of)  # They may be whole numbers as floats already.
            case Apply(op="cast", arguments=(x,)):
                return operations.cast(f, self.writer.machine, self.value(x), scalar.dtype)
            case Apply(op="bitcast", arguments=(x,)):
                return operations.bitcast(f, self.writer.machine, self.value(x), x.dtype, scalar.dtype)
            case Apply(op=op, arguments=arguments):
                return operations.apply(f, op, *map(self.value, arguments))
            case Checked():
                self._check(scalar)
                return self.value(scalar.value)
            case Reduction():
                return self._reduce(scalar)
        return self._sums(scalar).cast(of)

    def _sums(self, accumulator: Scalar) -> Value:
        sums = self._accumulator
        assert isinstance(accumulator, Accumulator) and sums is not None
        if not isinstance(accumulator, Gate):
            return sums
        return self.f.shuffle(sums, sums, range(accumulator.number, sums.type.lanes, sums.type.lanes // self.lanes))

    def _check(self, checked: Checked) -> None:
        failed = ~self.value(checked.condition)
        if self._mask is not None and failed.type.lanes > 1:
            failed &= self._mask
        with self.f.when(self.f.reduce("or", failed)):
            self.f.store(self.writer.argument(checked.fault).cast(I32), self.writer.argument(Status()))

    def _load(self, load: Load) -> Value:
        f, machine = self.f, self.writer.machine
        mask = self._condition(load.mask, with_tail=self.along in load.symbols)
        if self.along in scalars.symbols_behind([load.offset]):
            lanes = self._locate(load.buffer, load.offset, self.lanes)
            follows_data = any(self.along in each.scalar.symbols for each in scalars.lookups_in([load.offset]))
            read = access.load_often_dense if lanes.stride is None and not follows_data else access.load
            return read(f, machine, lanes, mask)
        one = self._locate(load.buffer, load.offset, 1)
        if mask is None or mask.type.lanes == 1:
            return access.load(f, machine, one, mask)
        return f.select(mask, access.load(f, machine, one, f.reduce("or", mask)), 0)

    def _locate(self, buffer: Buffer, offset: Size, lanes: int) -> access.Lanes:
        element, base = memory_type(buffer.dtype), self.writer.argument(buffer)
        stride = 1 if self.along is None or lanes == 1 else scalars.stride_along(offset, self.along)
        if stride is not None:
            return access.Lanes(element.vector(lanes), base.at(self.size(offset), element), self.size(stride))
        # Offsets that are used lie inside the buffer, whatever bounds can be proved for them.
        offsets = self._in_all_lanes(offset, narrowest_type(buffer.count)).splat(lanes)
        return access.Lanes(element.vector(lanes), base.at(offsets, element), None)

    def _condition(self, mask: Size, *, with_tail: bool) -> Value | None:
        tail = self._mask if with_tail else None
        if mask == 1:
            return tail
        holds = self._in_all_lanes.condition(mask)
        return holds if tail is None else holds & tail

    def _symbol(self, symbol: Symbol) -> Value:
        if isinstance(symbol, Lookup):
            return self.value(symbol.scalar)
        return self._axes[symbol] if symbol in self._axes else self.writer.argument(symbol.size)

    def _symbol_in_lanes(self, symbol: Symbol) -> Value:
        if symbol is not self.along:
            return self._symbol(symbol)
        of = narrowest_type(symbol.size + self.lanes)
        return self._axes[symbol].cast(of) + self.f.lane_numbers(of.vector(self.lanes))


def roots_of(stores: Sequence[Store]) -> list[Scalar]:
    """The scalars that the stores use directly."""
    lookups = scalars.lookups_in(size for item in stores for size in (item.offset, item.mask))
    return [*(lookup.scalar for lookup in lookups), *(item.value for item in stores)]
