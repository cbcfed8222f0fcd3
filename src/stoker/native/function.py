"""Modules, their functions, and structured control flow."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Literal

from stoker.native.instructions import Instructions
from stoker.native.types import BOOL, VOID, Type
from stoker.native.values import Block, Global, Operand, Value

Inlining = Literal["always", "never", "auto"]

_INLINING = {"always": "alwaysinline", "never": "noinline", "auto": ""}
_RARELY = ', !prof !{!"branch_weights", i32 1, i32 2000}'


class Function(Instructions):
    """A function being written. Each method appends instructions at its end."""

    def __init__(self, module: Module, name: str, parameters: Sequence[Type], returns: Type, heading: str) -> None:
        super().__init__(module.declarations)
        self.module = module
        self.symbol = Global(name)
        self.returns = returns
        self.parameters = tuple(Value(self, of, f"%p{position}") for position, of in enumerate(parameters))
        self._heading = heading
        self._block = "entry"
        self._loops: list[tuple[str, str]] = []
        self._last_when = (-1, "", "")

    def _begin(self, block: str) -> None:
        self._lines.append(f"{block}:")
        self._block = block

    def _jump(self, target: str, *, then_begin: str) -> None:
        self._lines.append(f"br label %{target}")
        self._begin(then_begin)

    def _branch(self, condition: Value, taken: str, other: str, *, then_begin: str, is_rare: bool = False) -> None:
        assert condition.type == BOOL, f"a condition must be one BOOL, not {condition.type}"
        self._lines.append(f"br {condition}, label %{taken}, label %{other}{_RARELY if is_rare else ''}")
        self._begin(then_begin)

    @contextmanager
    def when(self, condition: Value, *, is_rare: bool = False) -> Iterator[None]:
        """A branch that `is_rare` is kept out of the usual path's way, and out of its registers."""
        taken, other, after = self._fresh("then"), self._fresh("else"), self._fresh("after")
        self._branch(condition, taken, other, then_begin=taken, is_rare=is_rare)
        with self._inside(Block(is_cold=is_rare)):
            yield
        self._jump(after, then_begin=other)
        self._jump(after, then_begin=after)
        self._last_when = (len(self._lines), other, after)

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        """The other branch of the `when` block that has just ended."""
        position, self._block, after = self._last_when
        assert position == len(self._lines), "`otherwise` must directly follow a `when` block"
        del self._lines[-2:]
        with self._inside(Block()):
            yield
        self._jump(after, then_begin=after)
        self._last_when = (-1, "", "")

    def _preheader(self) -> Block:
        invariants: list[str] = []
        self._lines.append(invariants)
        return Block(invariants)

    @contextmanager
    def _repeating(self, block: Block, again: str, after: str) -> Iterator[None]:
        self._loops.append((again, after))
        with self._inside(block):
            yield
        self._loops.pop()

    @contextmanager
    def loop(self, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
        """Counts like `range`, upwards. The bounds are evaluated once."""
        first, limit, stride = self.alike(start, stop, step)
        before, body, latch, after = map(self._fresh, ("before", "loop", "next", "after"))
        self._branch(first < limit, before, after, then_begin=before)
        if None not in (first.known, limit.known, stride.known) and (first + stride >= limit).known:
            with self._repeating(Block(), after, after):
                yield first
            self._jump(after, then_begin=after)
            return
        with self._repeating(self._preheader(), latch, after):
            self._jump(body, then_begin=body)
            counter = self.emit(first.type, f"phi {first.type} [{first.text}, %{before}], [%{latch}.count, %{latch}]")
            yield counter
        self._jump(latch, then_begin=latch)
        self._lines.append(f"%{latch}.count = add {'nsw' if first.type.is_signed else 'nuw'} {counter}, {stride.text}")
        test = f"icmp {'slt' if first.type.is_signed else 'ult'} {first.type} %{latch}.count, {limit.text}"
        self._branch(self.emit(BOOL, test), body, after, then_begin=after)

    @contextmanager
    def while_(self, condition: Callable[[], Value] | None = None) -> Iterator[None]:
        """Repeats while `condition()` holds or, without one, until `break_` or `return_`."""
        head, body, after = self._fresh("while"), self._fresh("do"), self._fresh("after")
        with self._repeating(self._preheader(), head, after):
            self._jump(head, then_begin=head)
            if condition is not None:
                self._branch(condition(), body, after, then_begin=body)
            yield
        self._jump(head, then_begin=after)

    def continue_(self) -> None:
        self._jump(self._loops[-1][0], then_begin=self._fresh("dead"))

    def break_(self) -> None:
        self._jump(self._loops[-1][1], then_begin=self._fresh("dead"))

    def return_(self, result: Operand | None = None) -> None:
        """Returns. A function without a result also does so at its end."""
        self._lines.append("ret void" if result is None else f"ret {self.value(result, self.returns)}")
        self._begin(self._fresh("dead"))

    def text(self) -> str:
        end = "ret void" if self.returns == VOID else "unreachable"
        lines = [line if isinstance(line, str) else "\n".join(line) for line in self._entry + self._lines if line]
        return "\n".join([f"{self._heading} {{", "entry:", *lines, end, "}"])


class Module:
    """The functions and data of one object file."""

    def __init__(self) -> None:
        self.functions: dict[str, Function] = {}
        self.declarations: dict[str, str] = {}
        self._data: dict[tuple[bytes, int], Global] = {}

    def function(
        self,
        name: str,
        parameters: Sequence[Type],
        returns: Type = VOID,
        *,
        internal: bool = False,
        inline: Inlining = "auto",
        distinct_pointers: bool = False,
    ) -> Function:
        """Starts a function with C's calling convention.

        Other objects cannot see an `internal` one. `distinct_pointers` promises that memory which is written through
        one pointer parameter is reached through no other.
        """
        assert name not in self.functions, f"{name} is defined twice"
        listed = ", ".join(
            f"{of}{' noalias' if distinct_pointers and of.kind == 'pointer' else ''} %p{position}"
            for position, of in enumerate(parameters)
        )
        linkage = "internal" if internal else "dso_local"
        # Attribute group 0 describes the processor, and is added when the text is compiled.
        heading = f"define {linkage} {returns} {Global(name).text}({listed}) {_INLINING[inline]} #0"
        self.functions[name] = Function(self, name, parameters, returns, heading)
        return self.functions[name]

    def external(self, name: str) -> Global:
        """The address of a function that may be defined in another object. To call one, pass its name to `call`."""
        self.declarations.setdefault(name, f"declare void {Global(name).text}()")
        return Global(name)

    def data(self, content: bytes, *, align: int = 8) -> Global:
        """The address of read-only bytes. Equal contents are stored once."""
        return self._data.setdefault((content, align), Global(f"data.{len(self._data)}"))

    def text(self) -> str:
        parts = [function.text() for function in self.functions.values()]
        parts += [text for name, text in self.declarations.items() if name not in self.functions]
        for (content, align), symbol in self._data.items():
            escaped = "\\" + content.hex("\\") if content else ""
            parts.append(
                f'{symbol.text} = private unnamed_addr constant [{len(content)} x i8] c"{escaped}", align {align}'
            )
        return "\n".join(parts) + "\n"
