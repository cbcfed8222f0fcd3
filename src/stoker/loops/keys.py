"""Fingerprints of regions that leave out names and identities, so that they agree between layers and processes."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Mapping

from stoker.ir.sizes import Atom, Expr, Operation, Symbol, evaluate
from stoker.loops.buffers import Buffer
from stoker.loops.scalars import Fault, Lookup, Scalar


class _Fingerprint:
    """Spells each shared part once, and by its number after that."""

    def __init__(self, hints: Mapping[Symbol, int]) -> None:
        self._hints = hints
        self._numbers: dict[object, str] = {}
        self.lines: list[str] = []

    def spell(self, part: object) -> str:
        if isinstance(part, Atom | Buffer | Scalar):
            if part not in self._numbers:
                self.lines.append(self._define(part))
                self._numbers[part] = f"#{len(self.lines)}"
            return self._numbers[part]
        if isinstance(part, Expr):
            return "+".join(sorted(f"{factor}{sorted(map(self.spell, atoms))}" for atoms, factor in part.terms))
        if isinstance(part, tuple | list):
            return f"({','.join(map(self.spell, part))})"
        if isinstance(part, Fault):
            return "fault"
        return self._fields(part) if dataclasses.is_dataclass(part) else str(part)

    def _define(self, part: Atom | Buffer | Scalar) -> str:
        if isinstance(part, Lookup):
            return self.spell(("lookup", part.scalar, part.below))
        if isinstance(part, Symbol):
            return self.spell((part.low, part.high, part.below, self._hints.get(part)))
        if isinstance(part, Operation) and part.is_hoisted:
            is_hinted = part.symbols <= self._hints.keys()
            return self.spell((part.low, part.high, None, evaluate(part.size, self._hints) if is_hinted else None))
        if isinstance(part, Operation):
            return self.spell((part.op, part.operands))
        if isinstance(part, Buffer):
            return self.spell((part.dtype, part.count, part.storage.name))
        return self._fields(part)

    def _fields(self, part: object) -> str:
        assert dataclasses.is_dataclass(part)
        fields = [getattr(part, field.name) for field in dataclasses.fields(part) if field.init]
        return type(part).__name__ + self.spell(fields)


def fingerprint(parts: object, hints: Mapping[Symbol, int]) -> str:
    """A digest of nested tuples and dataclasses of sizes, buffers and scalars, at the hinted sizes."""
    printer = _Fingerprint(hints)
    whole = printer.spell(parts)
    return hashlib.sha256("\n".join([*printer.lines, whole]).encode()).hexdigest()[:32]
