"""Links x86-64 and aarch64 ELF objects into this process.

The objects are position independent, in the small code model, and have no writable data. So one read-only mapping holds
all their sections, and after them a stub for each outside symbol: a jump, and the address that it jumps to.
"""

import ctypes
import functools
import mmap
import os
import struct
from typing import Callable, Dict, Iterator, List, Mapping, NamedTuple, Optional, Sequence, Tuple

from . import jitdump
from .errors import EngineFileError
from .host import libc

_X86_64, _AARCH64 = 62, 183
_SYMBOL_TABLE, _RELOCATIONS = 2, 4
_WRITABLE, _ALLOCATED = 1, 2
_FUNCTION = 2
_STUB_BYTES = 16
_JUMPS = {
    _X86_64: bytes.fromhex("ff2502000000cccc"),  # jmp [rip + 2]
    _AARCH64: struct.pack("<II", 0x58000050, 0xD61F0200),  # ldr x16, . + 8; br x16
}

# The numbers of the two architectures' relocation types do not overlap.
_CALLS = (4, 282, 283)
_THROUGH_TABLE = (9, 41, 42, 311, 312)
_LOW_BITS_SCALE = {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4, 312: 3}


class _Section(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


class _Symbol(NamedTuple):
    name: str
    exported: bool
    section: int
    value: int
    function_bytes: int


class _Object:
    def __init__(self, data: bytes) -> None:
        self.data = data
        (self.machine,) = struct.unpack_from("<H", data, 18)
        table, count = struct.unpack_from("<Q12xH", data, 40)
        self.sections = [_Section(*struct.unpack_from("<IIQQQQIIQQ", data, table + 64 * i)) for i in range(count)]
        self.placed: Dict[int, int] = {}
        self.symbols: List[_Symbol] = []
        for section in self.sections:
            if section.kind == _SYMBOL_TABLE:
                names = self.contents(self.sections[section.link])
                for name, info, index, value, size in struct.iter_unpack("<IBxHQQ", self.contents(section)):
                    text = names[name : names.index(0, name)].decode()
                    self.symbols.append(_Symbol(text, info > 15, index, value, size * (info & 15 == _FUNCTION)))

    def contents(self, section: _Section) -> bytes:
        return self.data[section.offset : section.offset + section.size]

    def is_named(self, section: _Section, start: bytes) -> bool:
        (names,) = struct.unpack_from("<H", self.data, 62)
        return self.contents(self.sections[names]).startswith(start, section.name)

    def relocations(self) -> Iterator[Tuple[int, int, _Symbol, int]]:
        for section in self.sections:
            if section.kind == _RELOCATIONS and section.info in self.placed:
                for offset, kind, symbol, addend in struct.iter_unpack("<QIIq", self.contents(section)):
                    yield self.placed[section.info] + offset, kind, self.symbols[symbol], addend


class Library:
    """Linked code, which stays in memory as long as this object does."""

    def __init__(self, objects: Sequence[bytes], imports: Optional[Mapping[str, int]] = None) -> None:
        try:
            self._link([_Object(data) for data in objects], imports or {})
        except (struct.error, LookupError, ValueError, OverflowError, OSError) as error:
            raise EngineFileError(f"the engine's machine code cannot be linked: {error}.") from None

    def address(self, name: str) -> int:
        if name not in self._exports:
            raise EngineFileError(f"the engine's machine code lacks the function {name}. Build it again.")
        return self._exports[name]

    def _link(self, objects: List[_Object], imports: Mapping[str, int]) -> None:
        end = _place_sections(objects)
        self._image = image = mmap.mmap(
            -1, end + _STUB_BYTES * (1 + sum(len(item.symbols) for item in objects)), flags=mmap.MAP_PRIVATE
        )
        base = ctypes.addressof(ctypes.c_char.from_buffer(image))
        self._exports = {
            symbol.name: base + item.placed[symbol.section] + symbol.value
            for item in objects
            for symbol in item.symbols
            if symbol.exported and symbol.section in item.placed
        }
        stubs: Dict[int, int] = {}
        for item in objects:
            for index, offset in item.placed.items():
                image[offset : offset + item.sections[index].size] = item.contents(item.sections[index])
            for offset, kind, symbol, addend in item.relocations():
                if symbol.section:
                    target = base + item.placed[symbol.section] + symbol.value
                else:
                    target = self._exports.get(symbol.name) or imports.get(symbol.name) or _system_symbol(symbol.name)
                if kind in _THROUGH_TABLE or (kind in _CALLS and not base <= target < base + end):
                    stub = stubs.setdefault(target, end + _STUB_BYTES * len(stubs))
                    image[stub : stub + _STUB_BYTES] = _JUMPS[item.machine] + struct.pack("<Q", target)
                    target = base + stub + (8 if kind in _THROUGH_TABLE else 0)
                relocate(image, offset, kind, target + addend, base + offset)
        if libc.mprotect(base, len(image), mmap.PROT_READ | mmap.PROT_EXEC):
            raise OSError(f"the system forbids running generated code ({os.strerror(ctypes.get_errno())})")
        for item in objects if os.environ.get(jitdump.VARIABLE) else ():
            _announce(item, image, base)


def _place_sections(objects: List[_Object]) -> int:
    end = 0
    for item in objects:
        for index, section in enumerate(item.sections):
            if section.flags & _ALLOCATED and section.size:
                # Constants that hold addresses are marked writable, for the linker's sake alone.
                if section.flags & _WRITABLE and not item.is_named(section, b".data.rel.ro"):
                    raise ValueError("it has writable data")
                item.placed[index] = end + -end % max(section.alignment, 1)
                end = item.placed[index] + section.size
    return end + -end % _STUB_BYTES


def _announce(item: _Object, image: mmap.mmap, base: int) -> None:
    tables = [item.contents(section) for section in item.sections if item.is_named(section, b".debug_line\0")]
    for symbol in item.symbols:
        if symbol.function_bytes:
            start = item.placed[symbol.section] + symbol.value
            source, lines = jitdump.line_table(tables[0], base + start - symbol.value) if tables else (b"", [])
            code = image[start : start + symbol.function_bytes]
            jitdump.announce(item.machine, symbol.name, base + start, code, source, lines)


@functools.lru_cache(maxsize=None)
def _system_symbol(name: str) -> int:
    for library in (None, "libm.so.6", "libpthread.so.0"):
        function = getattr(ctypes.CDLL(library), name, None)
        if function is not None:
            return ctypes.cast(function, ctypes.c_void_p).value or 0
    raise LookupError(f"the C library has no function {name}")


def relocate(image: mmap.mmap, offset: int, kind: int, target: int, place: int) -> None:
    """Makes the instruction or datum at `offset`, whose address is `place`, refer to `target`."""

    def patch(bits: int) -> None:
        struct.pack_into("<I", image, offset, struct.unpack_from("<I", image, offset)[0] | bits)

    if kind in (1, 257):
        struct.pack_into("<Q", image, offset, target)
    elif kind in (24, 260):
        struct.pack_into("<q", image, offset, target - place)
    elif kind in (2, 4, 9, 41, 42, 261):
        struct.pack_into("<i", image, offset, target - place)
    elif kind in (282, 283):
        patch((target - place) >> 2 & 0x3FFFFFF)
    elif kind in (275, 311):
        pages = (target >> 12) - (place >> 12)
        patch((pages & 3) << 29 | (pages >> 2 & 0x7FFFF) << 5)
    elif kind in _LOW_BITS_SCALE:
        patch((target & 0xFFF) >> _LOW_BITS_SCALE[kind] << 10)
    else:
        raise ValueError(f"it has a relocation of the unknown type {kind}")


def entry_point(address: int) -> Callable[[int], int]:
    """`int64 function(void *)` at this address, which releases the GIL while it runs."""
    return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)(address)
