"""A kernel as one thread sees it: its parameters, its place in the grid, and the PTX that LLVM does not write itself.

Every access to memory is an instruction in PTX, predicated where need be. So a warp never diverges, and loads stay
where they were put: ahead of the multiplications that hide their latency.
"""

from __future__ import annotations

from collections.abc import Sequence

from stoker.ir.sizes import Size
from stoker.loops.buffers import Buffer
from stoker.loops.kernels import Guard, Launch
from stoker.native import BOOL, F32, I32, I64, U32, VOID, Function, Module, Type, Value
from stoker.targets.cuda.kernel import ENTRY, LlvmKernel
from stoker.targets.cuda.parameters import Parameters

WARP = 32
_CONSTRAINTS = {"i1": "b", "i16": "h", "i32": "r", "i64": "l", "float": "f"}
_ACCESSES = {1: "u8", 2: "u16", 4: "u32", 8: "v2.u32", 16: "v4.u32"}
_ALL_LANES = "0xffffffff"


def registers(first: int, count: int) -> str:
    """So many operands of an instruction, as one of PTX's vectors."""
    return "{" + ", ".join(f"${first + number}" for number in range(count)) + "}"


class Thread(Function):
    """With a `guard`, indices have 32 bits and the buffers that it names are aligned; see `guards.fast_guard`."""

    def __init__(self, kind: str, warps: int, guard: Guard | None) -> None:
        super().__init__(Module(), ENTRY, (), VOID, "")
        self.module.functions[ENTRY] = self
        self.passed = Parameters(int32=guard is not None, aligned=guard.aligned if guard else ())
        self.index = I32 if guard else I64
        self.threads = WARP * warps
        self._kind, self._aligned = kind, guard.aligned if guard else ()
        self.number = self.call("llvm.nvvm.read.ptx.sreg.tid.x", returns=I32) & (1 << self.threads.bit_length()) - 1
        self.lane, self.warp = self.number & WARP - 1, self.number >> 5
        self.block = self.call("llvm.nvvm.read.ptx.sreg.ctaid.x", returns=I32).cast(U32).cast(self.index)
        self.module.declarations["shared"] = "@shared = external addrspace(3) global [0 x i8], align 128"
        self.shared = self.emit(I32, "ptrtoint ptr addrspace(3) @shared to i32")

    def launch(self, blocks: Size, shared_bytes: int) -> Launch:
        types = (I32 if parameter.type == "i32" else I64 for parameter in self.passed.types)
        listed = ", ".join(f"{of} %{name}" for of, name in zip(types, self.passed.names, strict=True))
        self._heading = f"define ptx_kernel void @{ENTRY}({listed})"
        # Unless it is told that one block may have a multiprocessor to itself, ptxas spills to make room for more.
        bounds = (
            f'!nvvm.annotations = !{{!0, !1}}\n!0 = !{{ptr @{ENTRY}, !"reqntidx", i32 {self.threads}}}\n'
            f'!1 = !{{ptr @{ENTRY}, !"minctasm", i32 1}}\n'
        )
        source = self.module.text() + bounds
        kernel = LlvmKernel(self._kind, source, self.passed.types, self.threads // WARP, shared_bytes)
        return Launch(kernel, tuple(self.passed.arguments), (blocks,))

    # Parameters

    def size(self, size: Size, *, wide: bool = False) -> Value:
        """A number, or a size that the host computes."""
        of = I64 if wide else self.index
        if isinstance(size, int):
            return self.constant(size, of)
        return Value(self, of, f"%{self.passed.size(size, wide=wide)}")

    def address(self, buffer: Buffer, offset: Value) -> Value:
        return Value(self, I64, f"%{self.passed.pointer(buffer)}") + offset.cast(I64) * buffer.dtype.itemsize

    def is_aligned(self, buffer: Buffer) -> bool:
        return buffer.is_aligned or buffer in self._aligned

    def divide(self, dividend: Value, divisor: Value | int) -> tuple[Value, Value]:
        """The quotient and remainder of numbers that are not negative."""
        dividend, divisor = self.alike(dividend, divisor)
        unsigned = Type("unsigned", dividend.type.bits)
        quotient = self.quotient(dividend.cast(unsigned), self.maximum(divisor.cast(unsigned), 1)).cast(dividend.type)
        return quotient, dividend - quotient * divisor

    def place_in_grid(self, counts: Sequence[Size]) -> list[Value]:
        """The block's index in a grid of this shape, which is launched flat."""
        rest, index = self.block, []
        for count in reversed(counts[1:]):
            rest, position = self.divide(rest, self.size(count))
            index.append(position)
        return [rest, *reversed(index)]

    # PTX

    def ptx(self, text: str, results: Sequence[Type], *operands: Value, is_pure: bool = False) -> list[Value]:
        """In `text`, `$0` and so on stand for the results and then the operands."""
        constraints = [f"={_CONSTRAINTS[of.text]}" for of in results] + [_CONSTRAINTS[x.type.text] for x in operands]
        returned = "void" if not results else results[0].text if len(results) == 1 else _structure(results)
        kind, traits = ("asm", "memory(none)") if is_pure else ("asm sideeffect", "convergent")
        arguments = ", ".join(map(str, operands))
        call = f'call {returned} {kind} "{text}", "{",".join(constraints)}"({arguments}) nounwind willreturn {traits}'
        whole = self.emit(results[0] if results else VOID, call)
        if len(results) < 2:
            return [whole] * len(results)
        return [self.emit(of, f"extractvalue {returned} {whole.text}, {at}") for at, of in enumerate(results)]

    def barrier(self) -> None:
        self.ptx("bar.sync 0;", ())

    def barrier_any(self, condition: Value) -> Value:
        """A barrier that also tells whether the condition holds in any thread of the block."""
        return self.ptx("bar.red.or.pred $0, 0, $1;", [BOOL], condition)[0]

    def warp_barrier(self) -> None:
        self.ptx(f"bar.warp.sync {_ALL_LANES};", ())

    def exchange(self, x: Value, lanes: int) -> Value:
        """The 32-bit value of the lane whose number differs in these bits."""
        text = f"shfl.sync.bfly.b32 $0, $1, {lanes}, 31, {_ALL_LANES};"
        return self.ptx(text, [I32], x.bitcast(I32))[0].bitcast(x.type)

    # Memory

    def read(self, space: str, of: Type, address: Value, mask: Value | None = None) -> Value:
        """Up to 16 bytes, aligned to their size, from "shared", "global" or "global.nc". Zeros unless `mask` holds."""
        count = -(-of.bytes // 4)
        text = f"ld.{space}.{_ACCESSES[of.bytes]} {registers(0, count) if count > 1 else '$0'}, [${count}];"
        if mask is None or mask.known:
            words = self.ptx(text, [I32] * count, address)
        else:
            zeros = "".join(f"mov.u32 ${number}, 0; " for number in range(count))
            words = self.ptx(f"{zeros}@${count + 1} {text}", [I32] * count, address, mask)
        bits = self.joined(words) if of.bytes >= 4 else words[0].cast(Type("signed", 8 * of.bytes))
        return bits.bitcast(of)

    def write(self, space: str, x: Value, address: Value, mask: Value | None = None) -> None:
        words = self.words(x)
        text = f"st.{space}.{_ACCESSES[x.type.bytes]} [$0], {registers(1, len(words)) if len(words) > 1 else '$1'};"
        if mask is None or mask.known:
            self.ptx(text, (), address, *words)
        else:
            self.ptx(f"@${len(words) + 1} {text}", (), address, *words, mask)

    # Vectors

    def words(self, x: Value) -> list[Value]:
        """Its bits, in registers of 32."""
        if x.type.bytes < 4:
            return [x.bitcast(Type("unsigned", 8 * x.type.bytes)).cast(I32)]
        return lanes_of(x.bitcast(I32.vector(x.type.bytes // 4)))

    def joined(self, parts: Sequence[Value]) -> Value:
        """One vector of all their lanes."""
        if len(parts) == 1:
            return parts[0]
        lanes = [lane for part in parts for lane in lanes_of(part)]
        whole = Value(self, lanes[0].type.vector(len(lanes)), "poison")
        for number, lane in enumerate(lanes):
            whole = whole.with_lane(number, lane)
        return whole

    def part(self, x: Value, start: int, length: int) -> Value:
        return x if length == x.type.lanes else self.shuffle(x, x, range(start, start + length))

    def approximate(self, instruction: str, x: Value) -> Value:
        """ "ex2", "rcp" or "sqrt" of each float32, on the special function unit."""
        text = f"{instruction}.approx.ftz.f32 $0, $1;"
        return self.joined([self.ptx(text, [F32], lane, is_pure=True)[0] for lane in lanes_of(x)])


def lanes_of(x: Value) -> list[Value]:
    return [x.lane(number) for number in range(x.type.lanes)]


def _structure(types: Sequence[Type]) -> str:
    return "{" + ", ".join(of.text for of in types) + "}"
