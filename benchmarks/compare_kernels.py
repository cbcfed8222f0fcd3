"""Shows whether two commits generate the same kernels: python -m benchmarks.compare_kernels OLD NEW MODELS.

MODELS is a folder of ONNX files, such as `export_models.py` writes. Each is built by both commits with nothing timed,
so that estimates choose alike. What is compared is the LLVM IR or PTX, apart from names and line information. The
status is 1 if any kernel differs. A commit of "." means the working tree.
"""

from __future__ import annotations

import argparse
import difflib
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
SYMBOL = re.compile(r"[a-z_]+_[0-9a-f]{16}")
LINE_INFORMATION = re.compile(
    r"^\s*(\.loc\s.*|\.file\s.*|\$L__(tmp|func_begin|func_end)\d+:|\.section\s+\.debug(?s:.*))\n|, !dbg.*|^!.*\n",
    re.MULTILINE,
)


def source_of(commit: str, scratch: Path) -> Path:
    if commit == ".":
        return ROOT / "src"
    scratch.mkdir()
    archive = subprocess.run(["git", "-C", ROOT, "archive", commit, "src"], check=True, capture_output=True).stdout
    subprocess.run(["tar", "-x", "-C", scratch], input=archive, check=True)
    return scratch / "src"


def kernels(source: Path, model: Path, setting: str) -> dict[str, str]:
    target, _, precision = setting.partition(":")
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "stoker", "build", model, "-o", f"{folder}/engine", "--target", target]
        command += ["--precision", precision or "fp32", "--optimization-level", "0", "--dump-kernels", folder]
        environment = {**os.environ, "PYTHONPATH": str(source), "PYTHONHASHSEED": "0"}
        subprocess.run(command, env=environment, check=True, capture_output=True)
        listings = sorted(path for path in Path(folder).rglob("*") if path.suffix in (".ll", ".ptx"))
        return {
            str(path.relative_to(folder)): SYMBOL.sub("kernel", LINE_INFORMATION.sub("", path.read_text()))
            for path in listings
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commits", nargs=2)
    parser.add_argument("models", type=Path)
    parser.add_argument("--targets", nargs="+", default=["x86-64-v3", "x86-64-v4", "sm_90:fp16", "jetson-orin:fp16"])
    parser.add_argument("--lines", type=int, default=0, help="of each difference to show")
    arguments = parser.parse_args()
    differences = 0
    with tempfile.TemporaryDirectory() as scratch:
        sources = [source_of(commit, Path(scratch, str(place))) for place, commit in enumerate(arguments.commits)]
        for model in sorted(arguments.models.glob("*.onnx")):
            for setting in arguments.targets:
                old, new = (kernels(source, model, setting) for source in sources)
                changed = sorted(name for name in old | new if old.get(name) != new.get(name))
                print(f"{model.stem} for {setting}: {len(changed)} of {len(old | new)} kernels differ", flush=True)
                for name in changed if arguments.lines else ():
                    sides = (side.get(name, "").splitlines() for side in (old, new))
                    print(*list(difflib.unified_diff(*sides, name, name, lineterm=""))[: arguments.lines], sep="\n")
                differences += len(changed)
    sys.exit(bool(differences))


if __name__ == "__main__":
    main()
