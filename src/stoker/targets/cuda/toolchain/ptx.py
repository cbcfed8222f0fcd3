"""Edits of Triton's PTX, which add what PTX can say and Triton cannot; see `TritonKernel`.

Each raises if what it looks for is gone, since a kernel that another Triton spells differently could otherwise be
wrong without a word.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

SCRATCH_POINTERS = 2
"""Triton's kernels end with two parameters for scratch memory, which ours never use."""


class PtxError(Exception):
    def __init__(self, what: str) -> None:
        super().__init__(f"this Triton's PTX is not as Stoker expects: {what}. Please report this.")


def edited(ptx: str, parameters: Sequence[str], warps: int, cluster: int, unsigned: Sequence[bool]) -> str:
    """`parameters` are the types in the kernel's signature."""
    ptx = without_comments(ptx)
    descriptors = [type_ for type_ in parameters if type_.startswith("tensordesc")]
    # A descriptor is followed by its shape and its strides.
    count = len(parameters) + sum(2 * (type_.count(",") + 1) for type_ in descriptors) + SCRATCH_POINTERS
    declared = re.findall(r"\.param\s([^,)]*)", ptx.partition(".entry")[2].partition(")")[0])
    if len(declared) != count:
        raise PtxError(f"the kernel has {len(declared)} parameters, not {count}")
    ptx = _with_prefetched_tensor_maps(ptx, re.findall(r"\.b8 (\w+)\[128\]", " ".join(declared)), len(descriptors))
    if cluster > 1:
        ptx = _replaced(ptx, "\n.reqntid", f"\n.explicitcluster\n.reqnctapercluster {cluster}, 1, 1\n.reqntid")
    if any(unsigned):
        ptx = _replaced(ptx, ".s32.s8.s8", ".s32" + "".join(".u8" if each else ".s8" for each in unsigned))
    if re.search(r"\.target sm_[56]\d\b", ptx):
        # Before Volta every atomic is relaxed and spans the GPU, and may not say so.
        ptx = re.sub(r"atom\.global\.(gpu\.relaxed|relaxed\.gpu)", "atom.global", ptx)
    if "wgmma" in ptx:
        ptx = _with_descriptors_by_words(ptx)
    if "a_shift" in ptx:
        ptx = _with_moving_a(ptx)
    if "pair.begin" in ptx:
        ptx = _with_pairs(ptx, warps)
    return _without_packed_additions(ptx)


def _replaced(ptx: str, old: str, new: str, count: int = -1) -> str:
    if old not in ptx:
        raise PtxError(f"it has no {old.strip()}")
    return ptx.replace(old, new, count)


def _starting_with(ptx: str, line: str) -> str:
    before, entry, rest = ptx.partition(".entry")
    head, brace, body = rest.partition("\n{\n")
    if not brace:
        raise PtxError("the kernel's body was not found")
    return f"{before}{entry}{head}{brace}{line}\n{body}"


def _with_prefetched_tensor_maps(ptx: str, names: Sequence[str], count: int) -> str:
    if len(names) != count:
        raise PtxError(f"the kernel takes {len(names)} tensor maps, not {count}")
    for name in names:
        fetch = f"{{ .reg .b64 map; mov.b64 map, {name}; cvta.param.u64 map, map; prefetch.tensormap [map]; }}"
        ptx = _starting_with(ptx, fetch)
    return ptx


def _with_descriptors_by_words(ptx: str) -> str:
    """Adds to wgmma's matrix descriptors in 32 bits. Their low word is an address in shared memory, and never carries.

    Where two branches add the same constants in 64 bits, ptxas 12.8 may have one read a register that only the other
    sets. That gave one of three consumer warpgroups wrong results, or an illegal address.
    """
    descriptors = set(re.findall(r"%rd\d+", " ".join(re.findall(r"wgmma\.mma_async[^;]*", ptx))))
    widened = set(re.findall(r"cvt\.u64\.u32\s+(%rd\d+)", ptx))

    def by_words(found: re.Match[str]) -> str:
        high, low = divmod(int(found[3]) % 2**64, 2**32)
        if found[1] not in descriptors or found[2] not in widened or low >= 2**31:
            return found[0]
        added = f"cvt.u32.u64 low, {found[2]}; add.u32 low, low, {low};"
        return f"{{ .reg .b32 low; {added} mov.b64 {found[1]}, {{low, {high}}}; }}"

    return re.sub(r"add\.s64\s+(%rd\d+), (%rd\d+), (-?\d+);", by_words, ptx)


def _with_moving_a(ptx: str) -> str:
    """Adds the register that `hopper.move_a` sets to each wgmma's descriptor of A, by words too."""
    moved = (
        r"{ .reg .b64 moved; .reg .b32 low, high, x, y; mov.b64 {low, high}, \2; mov.b64 {x, y}, a_shift; "
        r"add.u32 low, low, x; add.u32 high, high, y; mov.b64 moved, {low, high}; \1, moved, \3 }"
    )
    ptx, count = re.subn(r"(wgmma\.mma_async\S*\s+\{[^}]*\}),\s*(%rd\d+),([^;]*;)", moved, ptx)
    if count != ptx.count("wgmma.mma_async"):
        raise PtxError("a wgmma does not take A by a descriptor")
    return _starting_with(ptx, ".reg .b64 a_shift;")


def _with_pairs(ptx: str, warps: int) -> str:
    """Has the copies and arrivals that `hopper` marks reach both blocks of a cluster of two.

    The cluster's barrier counts all threads, though some never get a job. So all but the first `warps` arrive at once.
    """
    arrival = f"{{ .reg .pred p; .reg .b32 x; mov.u32 x, %tid.x; setp.ge.u32 p, x, {32 * warps}; "
    ptx = _starting_with(ptx, arrival + "@p barrier.cluster.arrive; }")
    multicast = r"shared::cluster\1.multicast::cluster\2, 3;"
    remote = (
        r"\g<0> { .reg .b32 other; mov.u32 other, %cluster_ctarank; xor.b32 other, other, 1; "
        r"mapa.shared::cluster.u32 other, \2, other; \1 mbarrier.arrive.shared::cluster.b64 _, [other]; }"
    )

    def in_both(marked: re.Match[str]) -> str:
        text, copies = re.subn(r"shared::\w+(\.global\.mbarrier::complete_tx::bytes)( [^;]*);", multicast, marked[1])
        text, arrivals = re.subn(r"(@%p\d+) mbarrier\.arrive\.shared\S* _, \[(%r\d+)\];", remote, text)
        if not 0 < copies + arrivals == marked[1].count("mbarrier") or "$L" in text:
            raise PtxError("a multicast or its barrier is not where it was marked")
        return text

    return re.sub(r"pair\.begin;(.*?)pair\.end;", in_both, ptx, flags=re.DOTALL)


def _without_packed_additions(ptx: str) -> str:
    """ptxas 12.8 drops the constant of a packed 16-bit addition when half of the result goes unused."""
    halves = (
        r"{ .reg .b16 a, b, c, d; mov.b32 {a, b}, \2; mov.b32 {c, d}, \3; "
        r"add.s16 a, a, c; add.s16 b, b, d; mov.b32 \1, {a, b}; }"
    )
    ptx = re.sub(r"add\.[su]16x2\s+(%\w+), (%\w+), (%\w+);", halves, ptx)
    if left := re.search(r"add\.[su]16x2.*", ptx):
        raise PtxError(f"`{left[0]}` could not be unpacked")
    return ptx


def without_comments(ptx: str) -> str:
    lines = (line if ".file" in line else line.partition("//")[0].rstrip() for line in ptx.splitlines())
    return "".join(f"{line}\n" for line in lines if line)
