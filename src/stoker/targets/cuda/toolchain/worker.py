"""The processes that compile kernels.

They need neither a GPU nor PyTorch. Triton's stages are run one by one, since `triton.compile` would first spend a
second on hashing its own library, and then fill a cache of its own.
"""

from __future__ import annotations

import base64
import contextlib
import importlib
import io
import linecache
import re
import traceback
from pathlib import Path
from typing import Any

from triton import knobs
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler.compiler import ASTSource, make_backend
from triton.experimental.gluon._runtime import GluonASTSource

from stoker.targets.cuda.toolchain import shortcuts
from stoker.targets.cuda.toolchain.ptx import edited
from stoker.workers import serve


def define(source: str, entry: str, filename: str) -> Any:
    """Run a kernel's source, and give its entry. Triton reads a function's text back, so it must look like a file."""
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    namespace: dict[str, Any] = {"__name__": "generated"}
    exec(compile(source, filename, "exec"), namespace)
    return namespace[entry]


def _compile(request: dict[str, Any], *, is_plain: bool) -> dict[str, Any]:
    """If it `is_plain`, Triton takes no shortcuts, and knows the source's lines."""
    knobs.compilation.disable_line_info = not request["file"]
    target = GPUTarget("cuda", request["sm"], 32)
    backend = make_backend(target)
    options = backend.parse_options(request["options"])
    metadata = {"target": target, **vars(options), **request.get("llvm", {})}
    if "llvm" in request:
        code = _llvm_ptx(request, options)
    else:
        code = _triton_ptx(request, backend, options, metadata, is_plain)
    with contextlib.redirect_stdout(io.StringIO()) as log:
        is_wanted = request["assemble"] and metadata["shared"] <= request["shared_bytes"]
        cubin = backend.make_cubin(code, metadata, options, request["sm"]) if is_wanted else b""
    return {
        "ptx": code,
        "cubin": base64.b64encode(cubin).decode(),
        "threads": 32 * metadata["num_warps"],
        "shared_bytes": metadata["shared"],
        "registers": max(map(int, re.findall(r"Used (\d+) registers", log.getvalue())), default=0),
        "spills": any(map(int, re.findall(r"(\d+) bytes spill loads", log.getvalue()))),
    }


def _llvm_ptx(request: dict[str, Any], options: Any) -> str:
    from stoker.targets.cuda.toolchain.nvptx import ptx_of

    libdevice = Path(dict(options.extern_libs)["libdevice"])
    return ptx_of(request["source"], request["entry"], request["symbol"], request["sm"], options.ptx_version, libdevice)


def _triton_ptx(request: dict[str, Any], backend: Any, options: Any, metadata: dict[str, Any], is_plain: bool) -> str:
    function = define(request["source"], request["entry"], request["file"] or f"<{request['symbol']}>")
    function.repr = lambda _: request["symbol"]
    types, multiples = zip(*request["parameters"], strict=True)
    attributes = {(at,): [["tt.divisibility", multiple]] for at, multiple in enumerate(multiples) if multiple > 1}
    signature = dict(zip(function.arg_names, types, strict=True))
    if request["gluon"]:
        function.is_gluon = lambda: True
        signature = {name: _with_layout(type_) for name, type_ in signature.items()}
    source = (GluonASTSource if request["gluon"] else ASTSource)(function, signature, attrs=attributes)

    stages: dict[str, Any] = {}
    backend.add_stages(stages, options, source.language)
    context = ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)

    functions = backend.get_codegen_implementation(options)
    with contextlib.nullcontext() if is_plain else shortcuts.without_locations():
        code = source.make_ir(metadata["target"], options, functions, backend.get_module_map(), context)
    with contextlib.nullcontext() if is_plain else shortcuts.without_idle_passes(code, request["sm"]):
        for stage in ("ttir", "ttgir", "llir", "ptx"):
            code = stages[stage](code, metadata) if stage in stages else code
    if metadata["global_scratch_size"]:
        raise ValueError("the kernel asks for Triton's global scratch memory, which engines do not provide")
    return edited(code, types, options.num_warps, request["cluster"], request["unsigned"])


def _with_layout(type_: str) -> str:
    """Gluon wants to be told how a tensor descriptor's blocks lie in shared memory."""
    if not (described := re.fullmatch(r"tensordesc<[a-z]+(\d+)\[(.*)\]>", type_)):
        return type_
    bits, block = int(described[1]), described[2].split(",")
    return f"{type_[:-1]},NVMMASharedLayout({min(int(block[-1]) * bits // 8, 128)}, {bits}, {len(block)})>"


def _describe(error: BaseException) -> str:
    """Triton wraps an error once for each function on the way to it; the innermost two say what and where."""
    chain = [error]
    while cause := chain[-1].__cause__:
        chain.append(cause)
    return "".join(line for link in chain[-2:] for line in traceback.format_exception_only(link))


def _reply(request: dict[str, Any]) -> dict[str, Any]:
    if not request["file"]:
        with contextlib.suppress(Exception):  # The plain way says where the error is.
            return _compile(request, is_plain=False)
    try:
        return _compile(request, is_plain=True)
    except Exception as error:
        return {"error": _describe(error)}


def main() -> None:
    # Left alone, a `tl.dot` of float32 rounds its operands to TF32.
    knobs.language.fp32_default = "ieee"
    knobs.nvidia.dump_ptxas_log = True
    shortcuts.inspect_less()
    for name in ("math", "support", "hopper"):
        importlib.import_module(f"stoker.targets.cuda.device.{name}")
    serve(_reply)


if __name__ == "__main__":
    main()
