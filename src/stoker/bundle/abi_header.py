"""The C runtime's copy of the ABI. `python -m stoker.bundle.abi_header` writes it again."""

from __future__ import annotations

import json
from collections.abc import Iterable
from pathlib import Path

from stoker.runtime import abi

PATH = Path(__file__).parent / "c" / "stoker_abi.h"


def _enum(members: Iterable[tuple[str, int]]) -> str:
    return "enum {\n" + ",\n".join(f"    {name} = {value}" for name, value in members) + "\n};\n"


def abi_header() -> str:
    constants = {name: value for name, value in vars(abi).items() if name.isupper()}
    groups = (abi.Word, abi.Status, abi.Request, abi.Part, abi.Space, abi.Start, abi.Outcome)
    functions = (", ".join([*map(json.dumps, names), "NULL"][:2]) for names in abi.DRIVER_FUNCTIONS)
    parts = [
        "/* Private to stoker.c. Generated from runtime/abi.py, which says what these mean: do not edit. */\n",
        _enum((name, value) for name, value in constants.items() if isinstance(value, int)),
        "".join(f'#define NAME_{name} "{value}"\n' for name, value in constants.items() if isinstance(value, str)),
        *(_enum((f"{group.__name__.upper()}_{each.name}", each.value) for each in group) for group in groups),
        "static const char *const driver_names[][2] = {\n" + "".join(f"    {{{x}}},\n" for x in functions) + "};\n",
    ]
    return "\n".join(parts)


if __name__ == "__main__":
    PATH.write_text(abi_header())
