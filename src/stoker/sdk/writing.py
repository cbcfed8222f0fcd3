"""Writing the folder of `stoker sdk`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from stoker.bundle.nvinfer import Release, aliases, copied, running_files
from stoker.files.overwriting import RECORD, OutputFolder

from .compiling import LIBRARIES, compile_libraries
from .headers import building_headers

_HERE = Path(__file__).parent / "cpp"
_TEMPLATES = {
    "TensorRTConfig.cmake": ["lib/cmake/TensorRT/TensorRTConfig.cmake"],
    "TensorRTConfigVersion.cmake": ["lib/cmake/TensorRT/TensorRTConfigVersion.cmake"],
    "tensorrt.pc": ["lib/pkgconfig/tensorrt.pc", "lib/pkgconfig/nvinfer.pc"],
}


def sources(release: Release) -> dict[str, bytes]:
    """The folders `c`, `cpp` and `building`, by path. Every public header is in `cpp/include`."""
    generated = {name: text.encode() for name, text in building_headers().items()}
    return {
        **running_files(release),
        **dict(copied(_HERE / "include", "cpp/include")),
        **dict(copied(_HERE / "src", "building/src")),
        **aliases(dict.fromkeys(("NvCaffeParser.h", "NvUffParser.h"), "StokerLegacyParsers.h")),
        "building/src/generated.h": generated.pop("generated.h"),
        **{f"cpp/include/{name}": content for name, content in generated.items()},
    }


def write_sdk(folder: Path, release: Release, compiler: Sequence[str], flags: Sequence[str] = ()) -> list[Path]:
    """`release` is the one that the headers report, unless a program's macro says otherwise."""
    tree = sources(release)
    files = {
        path.removeprefix("cpp/"): content for path, content in tree.items() if path.startswith(("c/", "cpp/include/"))
    }
    files["include/stoker.h"] = tree["c/stoker.h"]
    for template, paths in _TEMPLATES.items():
        text = (_HERE / f"{template}.in").read_text().replace("@release@", ".".join(map(str, release)))
        files |= dict.fromkeys(paths, text.encode())
    # An installation of TensorRT itself has files of these names, and is refused.
    output = OutputFolder(folder, [*files, *(f"lib/{name}" for name in LIBRARIES)], [], marks=[RECORD])
    libraries = compile_libraries(tree, compiler, flags)
    return output.write(files | {f"lib/{name}": content for name, content in libraries.items()})
