"""Turning launches into commands, and collecting the code of their kernels."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from stoker.errors import UnsupportedError
from stoker.ir.sizes import Size
from stoker.loops.buffers import Buffer
from stoker.loops.kernels import LIBRARY, Argument, Compiled, Kernel, Launch, Status, TensorMap
from stoker.loops.scalars import Fault
from stoker.plan.commands import MOST_OPERANDS, MOST_TENSOR_MAPS, TENSOR_MAP_RANK, Kind, Operand, literal
from stoker.plan.emitting import Emitter, at_nodes
from stoker.runtime import abi, tables
from stoker.runtime.abi import Word


class KernelTable:
    """The kernels that a plan launches, numbered, and the objects that hold those of the host."""

    def __init__(self) -> None:
        self.kernels: dict[tables.Kernel, int] = {}
        self.objects: dict[bytes, None] = {}
        self._numbers: dict[Kernel, int] = {}

    def number(self, kernel: Kernel, compiled: Compiled) -> int:
        if kernel is LIBRARY:
            return self.kernels.setdefault(tables.Kernel(abi.LIBRARY), len(self.kernels))
        if kernel not in self._numbers:
            code = compiled.kernels[kernel]
            image = compiled.images[code.image]
            if image.ptx:
                entry = tables.Kernel(code.symbol, image.binary, image.ptx.encode(), code.shared_bytes)
            else:
                entry = tables.Kernel(code.symbol)
                self.objects.update(dict.fromkeys((image.binary, *image.callees)))
            self._numbers[kernel] = self.kernels.setdefault(entry, len(self.kernels))
        return self._numbers[kernel]


class Launcher:
    """Writes the launches of one function, for one processor."""

    def __init__(
        self,
        emitter: Emitter,
        table: KernelTable,
        compiled: Compiled,
        addresses: Mapping[Buffer, Operand],
        size: Callable[[Size], Operand],
    ) -> None:
        self._emitter, self._table, self._compiled = emitter, table, compiled
        self._addresses, self._size = addresses, size

    def launch(self, launch: Launch, guard: int | None = None) -> None:
        if len(launch.arguments) > MOST_OPERANDS // 2:
            raise UnsupportedError(f"a layer has {len(launch.arguments)} operands; the limit is {MOST_OPERANDS // 2}.")
        if launch.kernel is LIBRARY:
            operands = (self._argument(each, True) for each in launch.arguments)
            self._emitter.add(Kind.LIBRARY_CALL, self._emitter.ledger.new_words(), *operands, guard=guard)
            return
        number, code = self._table.number(launch.kernel, self._compiled), self._compiled.kernels[launch.kernel]
        on_gpu = bool(self._compiled.images[code.image].ptx)
        arguments = [self._argument(argument, on_gpu) for argument in launch.arguments]
        if not on_gpu:
            (tasks,) = launch.grid
            self._emitter.add(Kind.HOST_KERNEL, number, self._size(tasks), *arguments, guard=guard)
            return
        arguments += [literal(0)] * code.null_arguments
        maps = [(position, each) for position, each in enumerate(launch.arguments) if isinstance(each, TensorMap)]
        assert len(maps) <= MOST_TENSOR_MAPS
        described = [operand for position, each in maps for operand in self._tensor_map(position, each)]
        grid = map(self._size, (*launch.grid, 1, 1, 1)[:3])
        settings = code.threads, code.shared_bytes, code.dependent_launch, len(arguments)
        self._emitter.add(Kind.GPU_KERNEL, number, *grid, *settings, *arguments, *described, guard=guard)

    def _argument(self, argument: Argument, on_gpu: bool) -> Operand:
        match argument:
            case Buffer():
                return self._addresses[argument]
            case Fault():
                return literal(self._emitter.ledger.message(at_nodes(argument.nodes, argument.message)))
            case Status():
                return Operand(Word.DEVICE_STATUS if on_gpu else Word.STATUS)
            case TensorMap():
                return literal(0)
        return self._size(argument)

    def _tensor_map(self, position: int, described: TensorMap) -> list[Operand | int]:
        def innermost_first(values: Sequence[Size]) -> list[Operand]:
            return [self._size(value) for value in [*reversed(values), *[0] * (TENSOR_MAP_RANK - len(values))]]

        element = described.buffer.dtype.itemsize
        return [
            position,
            described.element_code,
            len(described.shape),
            self._addresses[described.buffer],
            self._size(described.offset * element),
            described.swizzle_code,
            *innermost_first(described.shape),
            *innermost_first([stride * element for stride in described.strides]),
            *innermost_first(described.box),
            self._size(described.cleared_bits),
        ]
