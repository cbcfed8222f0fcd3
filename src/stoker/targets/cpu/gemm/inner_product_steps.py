"""Two terms of each of a row's sums in a paired tile. `inner_product` has the identity.

These keep every arithmetic pipe busy, and then the choice and order of instructions decide the speed. So LLVM is left
little freedom.
"""

from __future__ import annotations

from collections.abc import Sequence

from stoker.native import F32, Function, Value
from stoker.targets.cpu.gemm.arithmetic import in_order

# Operands: the sum, twice; two vectors of weights; the addresses of the row's two words. Zen 4 lacks the register ports
# to read those words from registers, and runs a quarter faster if each instruction loads its own.
_PAIRED = "vaddps $5{1to16}, $2, %zmm30; vaddps $4{1to16}, $3, %zmm31; vfmadd231ps %zmm30, %zmm31, $0"
_PLAIN = "vfmadd231ps $4{1to16}, $2, $0; vfmadd231ps $5{1to16}, $3, $0"
_CONSTRAINTS = "=v,0,v,v,*m,*m,~{zmm30},~{zmm31},~{memory}"


def add_in_registers(
    f: Function, sums: Sequence[Value], words: Sequence[Value], weights: Sequence[Sequence[Value]], paired: int
) -> list[Value]:
    """`words` are addresses, and `weights` has two vectors for each sum. The last `paired` sums are paired."""
    left = [f.load(F32, word).splat(sums[0].type.lanes) for word in words]
    # Left alone, LLVM would start the additions before the multiplications, which is 10% slower, and move a sum into
    # a factor's register.
    result = [
        f.fma(left[1], right[1], f.fma(left[0], right[0], total))
        for total, right in zip(sums[:-paired], weights, strict=False)
    ]
    first, second = (in_order(f, word, result[0]) for word in left)
    for total, right in zip(sums[-paired:], weights[-paired:], strict=True):
        factors = first + right[1], second + right[0]
        result.append(in_order(f, f.fma(*factors, total), *factors))
    return result


def add_from_memory(
    f: Function, sums: Sequence[Value], words: Sequence[Value], weights: Sequence[Sequence[Value]], paired: int
) -> list[Value]:
    """The same with AVX-512, whose instructions can repeat a word from memory across the lanes."""
    addresses = [f"ptr elementtype(float) {word.text}" for word in words]

    def add(code: str, at: int) -> Value:
        of, operands = sums[at].type, ", ".join(map(str, (sums[at], *weights[at], *addresses)))
        return f.emit(of, f'call {of} asm sideeffect "{code}", "{_CONSTRAINTS}"({operands})')

    plain = len(sums) - paired
    last = [add(_PAIRED, at) for at in range(plain, len(sums))]
    return [*(add(_PLAIN, at) for at in range(plain)), *last]
