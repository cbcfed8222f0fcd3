"""Writing out each layer's kernels as text, for people and profilers to read."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from stoker.errors import OptionError
from stoker.loops.kernels import LIBRARY, Kernel, Target
from stoker.loops.steps import Layer, Step, walk_steps

INDEX = "kernels.tsv"
"""A line for each launch: its files' stem, the kernel's symbol, the tactic and the layer."""

_LONGEST_NAME = 100
_SUFFIXES = (".py", ".ptx", ".ll", ".s")


def dump_kernels(steps: Sequence[Step], target: Target, folder: Path) -> None:
    """Files are named by the layer's number and name, then the tactic's and the launch's number if there are more."""
    launches: dict[str, tuple[Kernel, str, str]] = {}
    for number, layer in enumerate(step for step in walk_steps(steps) if isinstance(step, Layer)):
        name = re.sub(r"[^A-Za-z0-9]+", "_", layer.name).strip("_")[:_LONGEST_NAME]
        for place, choice in enumerate(layer.choices):
            for order, launch in enumerate(choice.launches):
                if launch.kernel is not LIBRARY:
                    stem = f"{number:03}_{name}" + f"-{place}-{order}" * bool(place or order)
                    launches[stem] = launch.kernel, choice.tactic, layer.name
    # Layers that share a kernel share its line information too, which names the first of them.
    listings = target.listings({kernel: folder.absolute() / stem for stem, (kernel, *_) in reversed(launches.items())})
    rows = (
        "\t".join([stem, kernel.symbol, tactic, " ".join(layer.split())]) + "\n"
        for stem, (kernel, tactic, layer) in launches.items()
    )
    try:
        folder.mkdir(parents=True, exist_ok=True)
        _remove_earlier_dump(folder)
        (folder / INDEX).write_text("".join(rows), encoding="utf-8")
        for stem, (kernel, *_) in launches.items():
            for suffix, text in listings[kernel].items():
                (folder / f"{stem}{suffix}").write_text(text, encoding="utf-8")
    except OSError as error:
        raise OptionError(f"cannot write the kernels to {folder}: {error.strerror}. Name another folder.") from None


def _remove_earlier_dump(folder: Path) -> None:
    if (folder / INDEX).exists():
        for stem in re.findall(rb"^(\d+_[\w-]*)\t", (folder / INDEX).read_bytes(), re.MULTILINE):
            for suffix in _SUFFIXES:
                (folder / f"{stem.decode()}{suffix}").unlink(missing_ok=True)
