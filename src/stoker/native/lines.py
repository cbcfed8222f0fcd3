"""Line information that leads from machine code back to the text of its LLVM IR."""

from __future__ import annotations

import os
from pathlib import Path


def with_line_information(text: str, file: Path, first_line: int) -> str:
    """The text of a `Module` that is saved in `file` from that line on, each instruction marked by its line."""
    name = "\\" + os.fsencode(file).hex("\\")
    notes = [
        "distinct !DICompileUnit(language: DW_LANG_C, file: !1001, isOptimized: true, emissionKind: LineTablesOnly)",
        f'!DIFile(filename: "{name}", directory: "")',
        '!{i32 2, !"Debug Info Version", i32 3}',
        '!{i32 7, !"Dwarf Version", i32 4}',
    ]
    lines, scope = [], 0
    for number, line in enumerate(text.splitlines(), first_line):
        # The numbers start above those of any metadata in the text.
        note = 1000 + len(notes)
        if line.startswith("define"):
            line, scope = f"{line.removesuffix('{')}!dbg !{note} {{", note
            place = f"file: !1001, line: {number}, type: !DISubroutineType(types: !{{}})"
            notes.append(f"distinct !DISubprogram({place}, unit: !1000, spFlags: DISPFlagDefinition)")
        elif line == "}":
            scope = 0
        elif scope and not line.endswith(":"):
            line += f", !dbg !DILocation(line: {number}, scope: !{scope})"
        lines.append(line)
    lines += [f"!{1000 + number} = {note}" for number, note in enumerate(notes)]
    return "\n".join([*lines, "!llvm.dbg.cu = !{!1000}", "!llvm.module.flags = !{!1002, !1003}", ""])
