"""How a warp multiplies tiles in shared memory, on each generation of GPU.

A thread holds its sums as `mma.sync` lays them out: lane `4 g + t` has the rows `g + 8 i`, and of those the pairs of
columns from `2 t + 8 j`. Only `wmma`'s are elsewhere, and PTX does not say where.
"""

from __future__ import annotations

import abc
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from stoker.ir.dtypes import FLOAT16, FLOAT32, HALVES, INT8, UINT8, DType
from stoker.native import F16, F32, I32, Type, Value, Variable
from stoker.targets.cuda.gpus import GpuModel
from stoker.targets.cuda.setting import VECTOR_BYTES
from stoker.targets.cuda.simt import operations
from stoker.targets.cuda.simt.staging import Layout, Panels
from stoker.targets.cuda.simt.thread import Thread, lanes_of, registers

Sums = list[list[Variable]]
"""A thread's, by row and column."""

SLAB = 16
"""The rows of a warp's sums that go to shared memory at a time. Every extent of a warp's tile is a multiple of it."""

_PTX_TYPES = {FLOAT16: "f16", INT8: "s8", UINT8: "u8"}
_PTX_WITH_MMA = 65


@dataclass(frozen=True)
class Multiplier(abc.ABC):
    """`rate` is the multiply-adds that a multiprocessor does in a cycle."""

    left: DType
    right: DType
    rate: int

    name = ""
    on_tensor_cores = False
    most_depth = 256
    """In bytes, of a step."""

    @property
    def accumulator(self) -> Type:
        return I32 if self.left.itemsize == 1 else F32

    @property
    def least_depth(self) -> int:
        return VECTOR_BYTES

    def layout(self, rows: int, depth: int) -> Layout:
        """For so many rows of so many terms."""
        return Layout(rows, depth * self.left.itemsize)

    def zeros(self, f: Thread, rows: int, columns: int) -> Sums:
        return [[f.variable(0, self.accumulator) for _ in range(columns // 4)] for _ in range(rows // 8)]

    @abc.abstractmethod
    def multiply(self, f: Thread, sums: Sums, a: Panels, b: Panels) -> None:
        """Adds the products of the first rows of `a` and of `b`."""

    def spill(self, f: Thread, sums: Sums, start: Value, pitch: int) -> None:
        """Writes the sums of a `SLAB` to shared memory, with so many bytes from row to row."""
        own = start + (f.lane >> 2) * pitch + (f.lane & 3) * 8
        for i, row in enumerate(sums):
            for j in range(0, len(row), 2):
                f.write("shared", f.joined([row[j].value, row[j + 1].value]), own + 8 * i * pitch + 16 * j)

    def values(self, f: Thread, sums: Sums, scratch: Value) -> list[list[Value]]:
        """The sums in `mma.sync`'s layout. It may use the warp's `scratch_bytes` of shared memory."""
        return [[each.value for each in row] for row in sums]

    scratch_bytes = 0


def _update(sums: Sequence[Variable], values: Sequence[Value]) -> None:
    for variable, value in zip(sums, values, strict=True):
        variable.value = value


class Mma(Multiplier):
    """Turing: `ldmatrix` and `mma.sync`, in FP16 and for bytes of either sign."""

    name = "mma"
    on_tensor_cores = True

    def multiply(self, f: Thread, sums: Sums, a: Panels, b: Panels) -> None:
        for byte in range(0, a.layout.depth, VECTOR_BYTES):
            left, right = self._fragments(f, a, len(sums), byte), self._fragments(f, b, len(sums[0]) // 2, byte)
            height = 2 if self.left == FLOAT16 else 1
            for i, j in itertools.product(range(0, len(left), height), range(len(right))):
                own = [each for row in sums[i : i + height] for each in row[2 * j : 2 * j + 2]]
                operands = *left[i : i + height], right[j], *(each.value for each in own)
                _update(own, f.ptx(self._instruction, [self.accumulator] * len(own), *operands))

    @property
    def _instruction(self) -> str:
        if self.left == FLOAT16:
            shape, operands = "m16n8k8.row.col.f32.f16.f16.f32", ((0, 4), (4, 2), (6, 1), (7, 4))
        else:
            types = f"{_PTX_TYPES[self.left]}.{_PTX_TYPES[self.right]}"
            shape, operands = f"m8n8k16.row.col.s32.{types}.s32", ((0, 2), (2, 1), (3, 1), (4, 2))
        return f"mma.sync.aligned.{shape} {', '.join(itertools.starmap(registers, operands))};"

    @staticmethod
    def _fragments(f: Thread, panels: Panels, count: int, byte: int) -> list[Value]:
        """A register for each eight rows. Every lane gives a valid address, as sm_75 demands."""
        found: list[Value] = []
        while taken := min(count - len(found), 4):
            text = f"ldmatrix.sync.aligned.m8n8.x{taken}.shared.b16 {registers(0, taken)}, [${taken}];"
            found += f.ptx(text, [I32] * taken, panels.at(f.lane & 8 * taken - 1, byte, 8 * len(found)))
        return found


class Wmma(Multiplier):
    """Volta and Xavier: `wmma`, whose fragments only its own loads and stores may fill and read.

    A panel is as wide as a fragment's K, which is the stride that PTX's rule on alignment allows without padding.
    """

    name = "wmma"
    on_tensor_cores = True
    _SCRATCH_PITCH = 96
    scratch_bytes = SLAB * _SCRATCH_PITCH

    @property
    def least_depth(self) -> int:
        return 16 * self.left.itemsize

    @property
    def most_depth(self) -> int:  # type: ignore[override]
        """Panels start on multiples of 32 bytes, so only four of bytes can start in different banks."""
        return 256 if self.left == FLOAT16 else 64

    def layout(self, rows: int, depth: int) -> Layout:
        return Layout(rows, depth * self.left.itemsize, self.least_depth, is_strided=True)

    def multiply(self, f: Thread, sums: Sums, a: Panels, b: Panels) -> None:
        words, kind = (8, "f16") if self.left == FLOAT16 else (2, _PTX_TYPES[self.left])
        types = "f32.f32" if self.left == FLOAT16 else f"s32.{kind}.{kind}.s32"
        operands = itertools.starmap(registers, ((0, 8), (8, words), (8 + words, words), (8 + 2 * words, 8)))
        instruction = f"wmma.mma.sync.aligned.row.col.m16n16k16.{types} {', '.join(operands)};"

        def load(operand: str, order: str, address: Value) -> list[Value]:
            text = f"wmma.load.{operand}.sync.aligned.{order}.m16n16k16.shared.{kind} {registers(0, words)}"
            return f.ptx(f"{text}, [${words}], 16;", [I32] * words, address)

        for byte in range(0, a.layout.depth, self.least_depth):
            left = [load("a", "row", a.at(8 * i, byte)) for i in range(0, len(sums), 2)]
            for j in range(0, len(sums[0]), 4):
                right = load("b", "col", b.at(4 * j, byte))
                for i, fragment in enumerate(left):
                    own = self._fragment(sums[2 * i :], j)
                    values = (each.value for each in own)
                    _update(own, f.ptx(instruction, [self.accumulator] * 8, *fragment, *right, *values))

    @staticmethod
    def _fragment(sums: Sums, column: int) -> list[Variable]:
        return [*sums[0][column : column + 4], *sums[1][column : column + 4]]

    def spill(self, f: Thread, sums: Sums, start: Value, pitch: int) -> None:
        kind = "f32" if self.left == FLOAT16 else "s32"
        text = f"wmma.store.d.sync.aligned.row.m16n16k16.shared.{kind} [$0], {registers(1, 8)}, {pitch // 4};"
        for j in range(0, len(sums[0]), 4):
            f.ptx(text, (), start + 16 * j, *(each.value for each in self._fragment(sums, j)))

    def values(self, f: Thread, sums: Sums, scratch: Value) -> list[list[Value]]:
        found: list[list[Value]] = [[] for _ in sums]
        own = scratch + (f.lane >> 2) * self._SCRATCH_PITCH + (f.lane & 3) * 8
        for i, j in itertools.product(range(0, len(sums), 2), range(0, len(sums[0]), 4)):
            self.spill(f, [row[j : j + 4] for row in sums[i : i + 2]], scratch, self._SCRATCH_PITCH)
            f.warp_barrier()
            for row, pair in itertools.product(range(2), range(2)):
                address = own + 8 * row * self._SCRATCH_PITCH + 32 * pair
                found[i + row] += lanes_of(f.read("shared", self.accumulator.vector(2), address))
            f.warp_barrier()
        return found


class Fma(Multiplier):
    """Plain float32 multipliers, for floats of any width. Each thread multiplies its own rows by its own columns."""

    name = "fma"

    def multiply(self, f: Thread, sums: Sums, a: Panels, b: Panels) -> None:
        row, pair = f.lane >> 2, 2 * (f.lane & 3)
        of = operations.type_of(self.left).vector(VECTOR_BYTES // self.left.itemsize)
        with f.loop(0, f.value(a.layout.depth, I32), VECTOR_BYTES) as byte:
            left = [self._terms(f, f.read("shared", of, a.at(row, byte, 8 * i))) for i in range(len(sums))]
            for j in range(len(sums[0])):
                right = self._terms(f, f.read("shared", of, b.at(pair + j % 2, byte, j // 2 * 8)))
                totals = [own[j].value for own in sums]
                for number, y in enumerate(right):
                    totals = [self._added(f, x[number], y, total) for x, total in zip(left, totals, strict=True)]
                _update([own[j] for own in sums], totals)

    def _terms(self, f: Thread, chunk: Value) -> list[Value]:
        """The operands of the instructions that multiply 16 bytes."""
        return lanes_of(operations.cast(f, chunk, self.left, FLOAT32))

    def _added(self, f: Thread, x: Value, y: Value, total: Value) -> Value:
        return f.intrinsic("fma", x, y, total)


class Dp4a(Fma):
    """Pascal: four products of bytes in one instruction."""

    name = "dp4a"

    def _terms(self, f: Thread, chunk: Value) -> list[Value]:
        return f.words(chunk)

    def _added(self, f: Thread, x: Value, y: Value, total: Value) -> Value:
        types = ".".join("u32" if dtype == UINT8 else "s32" for dtype in (self.left, self.right))
        return f.ptx(f"dp4a.{types} $0, $1, $2, $3;", [I32], x, y, total, is_pure=True)[0]


class Half2(Fma):
    """The Nano, TX2 and P100: two FP16 products in one instruction, summed in FP16 for one step and then in float32.

    A step's sum may overflow where the whole would not. Whoever uses this must rule that out, or look for it.
    """

    name = "f16x2"
    most_depth = 128

    def multiply(self, f: Thread, sums: Sums, a: Panels, b: Panels) -> None:
        pairs = [[f.variable(0, F16.vector(2)) for _ in row] for row in sums]
        super().multiply(f, pairs, a, b)
        for total, pair in zip(itertools.chain(*sums), itertools.chain(*pairs), strict=True):
            even, odd = lanes_of(pair.value)
            total.value += (even + odd).cast(F32)

    def _terms(self, f: Thread, chunk: Value) -> list[Value]:
        return [word.bitcast(F16.vector(2)) for word in f.words(chunk)]


def widened(dtype: DType, gpu: GpuModel) -> Multiplier:
    return Fma(dtype, dtype, gpu.float_lanes)


def multiplier_for(left: DType, right: DType, gpu: GpuModel) -> Multiplier | None:
    """The best for these types, or None where Triton's kernels serve."""
    has_mma = gpu.sm >= 75 and (gpu.ptx_version or _PTX_WITH_MMA) >= _PTX_WITH_MMA
    if gpu.tensor_core_dtypes:
        return None
    if {left, right} <= {INT8, UINT8}:
        if has_mma or (gpu.sm >= 72 and left == right):
            return (Mma if has_mma else Wmma)(left, right, gpu.tensor_operations)
        return Dp4a(left, right, 4 * gpu.float_lanes) if gpu.sm >= 61 else None
    if left != right or left not in (FLOAT32, *HALVES):
        return None
    if left == FLOAT16 and gpu.sm >= 70:
        return (Mma if has_mma else Wmma)(left, right, gpu.tensor_operations // 2)
    # The GTX 10 series has packed FP16 too, at a sixty-fourth of the rate.
    return Half2(left, right, 2 * gpu.float_lanes) if left == FLOAT16 and gpu.sm != 61 else widened(left, gpu)
