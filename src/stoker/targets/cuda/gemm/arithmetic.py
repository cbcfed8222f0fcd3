"""How blocks of each type are multiplied."""

from __future__ import annotations

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from stoker.ir.dtypes import FLOAT32, HALVES, INT8, INT32, UINT8, DType
from stoker.ir.sizes import Size
from stoker.targets.cuda.operations import type_name
from stoker.targets.cuda.setting import Setting
from stoker.targets.cuda.writer import KernelWriter

_FLOAT8 = {np.dtype(ml_dtypes.float8_e4m3fn): "tl.float8e4nv"}
_BYTES = frozenset({INT8, UINT8})
_TF32_TOLERANCE = 1e-2
_FEWEST_SPLIT_ROWS = 32
"""With fewer, a GEMM waits for its weights and not for the multipliers."""


@dataclass(frozen=True)
class Arithmetic:
    left: DType
    right: DType
    on_tensor_cores: bool
    splits: bool = False
    """Whether it is 3xTF32."""
    splits_weights: bool = False
    """wgmma takes B from shared memory alone, so there it pays to hold both parts, at twice the memory."""

    @property
    def itemsize(self) -> int:
        return self.left.itemsize

    @property
    def accumulator(self) -> DType:
        return INT32 if self.left in _BYTES else FLOAT32

    @property
    def least_k(self) -> int:
        return 32 if self.itemsize == 1 else 16

    @property
    def unsigned(self) -> tuple[bool, bool]:
        """Which operands the tensor cores must read as unsigned."""
        return self.on_tensor_cores and self.left == UINT8, self.on_tensor_cores and self.right == UINT8

    @property
    def seen_as(self) -> str:
        """The type in which the tensor cores are given both operands."""
        return _FLOAT8.get(self.left, "tl.int8") if self.itemsize == 1 else type_name(self.left)

    @property
    def is_tf32(self) -> bool:
        return self.on_tensor_cores and self.left == FLOAT32 and not self.splits

    @property
    def label(self) -> str:
        return " 3xtf32" * self.splits

    @property
    def tolerance(self) -> float:
        """What it may err by beyond its operands' type: TF32 has FP16's digits."""
        return _TF32_TOLERANCE if self.is_tf32 else 0.0

    def prepared(self, operand: str) -> str:
        """A block as `multiply_add` takes it. Tensor cores cut a float32's last bits off, which would shrink sums."""
        if self.splits:
            return f"split_tf32({operand})"
        return f"nearest_tf32({operand})" if self.is_tf32 else operand

    def unsplit(self) -> Arithmetic:
        return Arithmetic(self.left, self.right, False) if self.splits else self

    def declare(self, writer: KernelWriter) -> None:
        if self.splits:
            writer.use("stoker.targets.cuda.device.tf32", "dot_3xtf32", "split_tf32")

    def zeros(self, rows: int, columns: int) -> str:
        return f"tl.zeros(({rows}, {columns}), {type_name(self.accumulator)})"

    def multiply_add(self, left: str, right: str, total: str) -> str:
        """An expression for `total + left @ right`."""
        if not self.on_tensor_cores:
            operands = f"{left}.to(tl.float32), {right}.to(tl.float32)"
            if self.left in _BYTES:
                # Up to 256 products of bytes add up exactly in float32, and no step has more.
                return f"{total} + tl.dot({operands}).to(tl.int32)"
            return f"tl.dot({operands}, {total})"
        if self.splits:
            return f"dot_3xtf32({left}, {right}, {total})"
        if self.itemsize > 1:
            return f"tl.dot({left}, {right}, {total}{', input_precision=' + repr('tf32') if self.is_tf32 else ''})"
        seen = f".to({self.seen_as}, bitcast=True)"
        return f"tl.dot({left}{seen}, {right}{seen}, {total}, out_dtype={type_name(self.accumulator)})"


def arithmetic_for(left: DType, right: DType, rows: Size, setting: Setting) -> Arithmetic | None:
    """None for types that only plain loops multiply."""
    fast = setting.gpu.tensor_core_dtypes
    if {left, right} <= _BYTES:
        return Arithmetic(left, right, INT8 in fast)
    if left != right:
        return None
    if left == FLOAT32:
        splits = not setting.tf32 and setting.gpu.gains_by_3xtf32 and setting.hint(rows) >= _FEWEST_SPLIT_ROWS
        return Arithmetic(left, right, splits or (setting.tf32 and bool(fast)), splits, splits and setting.gpu.sm >= 90)
    return Arithmetic(left, right, left in fast) if left in HALVES or left in fast else None
