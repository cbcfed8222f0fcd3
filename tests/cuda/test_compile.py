"""Compiling ahead of time, which needs no GPU."""

import dataclasses
import importlib.metadata
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from stoker.errors import OptionError, UnsupportedError
from stoker.ir import dtypes, operations, sizes
from stoker.ir.dtypes import FLOAT16, FLOAT32
from stoker.loops.buffers import Buffer, Storage
from stoker.loops.nests import Nest, store
from stoker.loops.scalars import Reduction, apply, convert, load
from stoker.targets.cuda.gpus import gpu_named
from stoker.targets.cuda.nests import nest_candidates, render_nest
from stoker.targets.cuda.target import CudaTarget
from stoker.targets.cuda.toolchain import compile as compiling
from stoker.targets.cuda.toolchain import ptx
from stoker.targets.cuda.writer import KernelWriter

triton = pytest.importorskip("triton")
HOPPER = gpu_named("sm_90")


def softmax(rows=4096, storage=Storage.TEMPORARY):
    row, column = sizes.new_axis(rows), sizes.new_axis(1024)
    offset = row.size * 1024 + column.size
    x = load(Buffer(FLOAT16, (rows, 1024), storage), offset)
    weight = apply("exp", apply("sub", x, Reduction(FLOAT32, "max", (column,), x)))
    value = apply("div", weight, Reduction(FLOAT32, "add", (column,), weight))
    return Nest((row,), (column,), (store(Buffer(FLOAT16, (rows, 1024)), offset, value),))


def kernel_of(nest, gpu=HOPPER, hints=None):
    (launch,) = render_nest(nest, hints or {}, gpu)
    return launch.kernel


def image_of(kernel, gpu=HOPPER):
    (image,) = CudaTarget(gpu).compile([kernel]).images
    return image


def loads_in(kernel):
    return re.findall(r"ld\.global\S*", image_of(kernel).ptx)


def test_equal_layers_are_one_kernel():
    symbols = [sizes.Symbol(name) for name in "ab"]
    assert len({kernel_of(softmax(symbol.size), hints={symbol: 64}) for symbol in symbols}) == 1


def test_a_row_is_loaded_once_and_sixteen_bytes_at_a_time():
    assert loads_in(kernel_of(softmax())) == ["ld.global.v4.b32"]


def test_inputs_are_aligned_and_indices_have_32_bits_only_under_a_guard():
    rows = sizes.Symbol("rows")
    nest = softmax(rows.size, Storage.INPUT)
    plain, fast = kernel_of(nest, hints={rows: 4096}), next(nest_candidates([nest], {rows: 4096}, HOPPER))
    assert "tl.int32" not in plain.source
    assert not any(".v" in load for load in loads_in(plain))
    assert [buffer.storage for buffer in fast.guard.aligned] == [Storage.INPUT]
    assert [sizes.evaluate(fast.guard.condition, {rows: count}) for count in (4096, 2**21)] == [1, 0]
    assert loads_in(fast.launches()[0].kernel) == ["ld.global.v4.b32"]


def test_code_holds_no_paths_and_waits_for_its_predecessor():
    image = image_of(kernel_of(softmax()))
    assert image.binary.startswith(b"\x7fELF")
    assert not re.search(r"\.(file|loc)\s|\.py", image.ptx)
    assert not re.search(rb"/tmp|\.py|\.ptx|\.debug_line", image.binary)
    assert "griddepcontrol.wait" in image.ptx


@pytest.mark.parametrize("architecture", ["sm_53", "sm_72", "sm_87"])
def test_old_drivers_get_ptx_that_they_know(architecture, tmp_path):
    gpu, axis = gpu_named(architecture), sizes.new_axis(64)
    x = load(Buffer(dtypes.BFLOAT16, (64,)), axis.size)
    floating = {op: each.arity for op, each in operations.OPERATIONS.items() if FLOAT32 in each.accepts}
    values = [convert(apply(op, *[x] * arity), FLOAT16) for op, arity in floating.items()]
    values += [convert(apply("exp", x), dtype) for dtype in sorted(dtypes.ARITHMETIC, key=str)]
    pointwise = Nest((axis,), (), tuple(store(Buffer(value.dtype, (64,)), axis.size, value) for value in values))
    assembler = Path(triton.__file__).parent / "backends/nvidia/bin/ptxas"
    for nest in (pointwise, softmax()):
        image = image_of(kernel_of(nest, gpu), gpu)
        assert not image.binary
        assert f".version {gpu.ptx_version / 10}\n.target {architecture}\n" in image.ptx
        (tmp_path / "kernel.ptx").write_text(image.ptx)
        subprocess.run([assembler, "-arch", architecture, "kernel.ptx"], cwd=tmp_path, check=True)


def test_float32_products_are_not_tf32_unless_they_say_so():
    def ptx_with(options):
        writer = KernelWriter("product", HOPPER, int32=True)
        square = "tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]"
        at = writer.body.block.value(f"{writer.parameters.pointer(Buffer(FLOAT32, (64, 64)))} + {square}")
        writer.body.block.line(f"tl.store({at}, tl.dot(tl.load({at}), tl.load({at}){options}))")
        return image_of(writer.launch((1,), warps=4).kernel).ptx

    assert "tf32" not in ptx_with("")
    assert "tf32" in ptx_with(", input_precision='tf32'")


@pytest.mark.parametrize(
    ("change", "parameters", "cluster", "unsigned", "words"),
    [
        ((".reqntid", ".maxntid"), ["*fp16"] * 2, 2, (False, False), "no .reqntid"),
        (("", ""), ["*fp16"] * 2, 1, (True, False), "no .s32.s8.s8"),
        (("", ""), ["*fp16"], 1, (False, False), "4 parameters, not 3"),
        ((".entry k(", ".entry k(.param .u64 m,"), ["tensordesc<fp16[8]>"], 1, (False, False), "0 tensor maps, not 1"),
        (("ret;", "add.s16x2 %r1, %r2, 7;"), ["*fp16"] * 2, 1, (False, False), "could not be unpacked"),
        (("ret;", "pair.begin; mbarrier.inval [%r1]; pair.end;"), ["*fp16"] * 2, 2, (False, False), "not where it was"),
    ],
)
def test_an_edit_of_ptx_fails_if_its_pattern_is_gone(change, parameters, cluster, unsigned, words):
    text = ".entry k(.param .u64 a, .param .u64 b, .param .u64 c, .param .u64 d)\n.reqntid 32\n{\nret;\n}\n"
    with pytest.raises(ptx.PtxError, match=words):
        ptx.edited(text.replace(*change), parameters, 1, cluster, unsigned)


@pytest.mark.parametrize(
    ("constant", "low", "high"), [(0x4000004000000002, 2, 0x40000040), (0x8000002000000206 - 2**64, 0x206, 0x80000020)]
)
def test_only_matrix_descriptors_are_added_by_words(constant, low, high):
    other = f"add.s64 %rd3, %rd1, {constant};"
    body = f"cvt.u64.u32 %rd1, %r1;\nadd.s64 %rd2, %rd1, {constant};\n{other}\nwgmma.mma_async {{%r2}}, %rd2, %rd4;"
    text = ptx.edited(f".entry k(.param .u64 a, .param .u64 b)\n{{\n{body}\n}}\n", [], 4, 1, (False, False))
    assert f"add.u32 low, low, {low}; mov.b64 %rd2, {{low, {high}}};" in text and other in text


def test_a_coefficient_may_leave_32_bits_where_the_index_does_not():
    """GroupNorm reads a picture like this. Flattening the axes multiplies the negative coefficient by 32."""
    pixel, channel = sizes.new_axis(768 * 768), sizes.new_axis(128)
    count = 128 * 768 * 768
    x = load(Buffer(FLOAT16, (count,)), channel.size * (count // 4) + channel.size // 4 * (1 - count) + pixel.size * 32)
    kernel = kernel_of(
        Nest((pixel, channel), (), (store(Buffer(FLOAT16, (count,)), pixel.size * 128 + channel.size, x),))
    )
    assert "tl.int64" not in kernel.source and image_of(kernel).binary


def test_the_cache_is_used_and_repaired(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    kernel = kernel_of(softmax())
    first = image_of(kernel)
    with monkeypatch.context() as patch:
        patch.setattr(compiling, "_workers", None)
        assert image_of(kernel) == first
    (entry,) = (tmp_path / "stoker/kernels").glob("*/*")
    entry.write_bytes(entry.read_bytes()[:-9])
    assert image_of(kernel) == first


def test_a_broken_kernel_or_a_crash_loses_only_that_kernel(caplog):
    good = kernel_of(softmax(77))
    broken = dataclasses.replace(good, source=good.source.replace("tl.load", "tl.no_such_thing"))
    crashing = dataclasses.replace(good, source="import os; os._exit(3)")
    assert list(CudaTarget(HOPPER).compile([broken, crashing, good]).kernels) == [good]
    assert "no_such_thing" in caplog.text
    assert "status 3" in caplog.text


def test_a_worker_that_has_ended_is_replaced():
    image_of(kernel_of(softmax(78)))
    for server in compiling._workers._servers:
        if not server.has_ended():
            os.killpg(server._process.pid, signal.SIGKILL)
            server._process.wait()
    assert image_of(kernel_of(softmax(79))).binary


def test_a_kernel_that_needs_too_much_shared_memory_is_left_out_unless_it_is_the_last_resort():
    tiny = dataclasses.replace(HOPPER, shared_bytes_per_block=0)
    target = CudaTarget(tiny)
    assert not target.compile([kernel_of(softmax())]).kernels
    with pytest.raises(UnsupportedError, match="sm_90"):
        target.compile([launch.kernel for launch in target.nest(softmax(), {})])


def test_a_script_without_a_main_guard_runs_once_and_never_imports_triton(tmp_path):
    script = tmp_path / "scripts/script.py"
    script.parent.mkdir()
    script.write_text(
        "import sys\n"
        "from stoker.targets.cuda import gpus, poisoning, target\n"
        "print('started')\n"
        "gpu = gpus.gpu_named('sm_80')\n"
        "print(len(target.CudaTarget(gpu).compile([poisoning.poison_launch([], gpu).kernel]).images))\n"
        "print({'triton', 'torch'} & set(sys.modules))\n"
    )
    # A file in the current folder must not stand in for a module that the workers need.
    (tmp_path / "triton.py").write_text("raise SystemExit")
    result = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert (result.stdout.split(), result.stderr) == (["started", "1", "set()"], "")


def test_missing_triton_and_unknown_gpus_are_explained(monkeypatch):
    def version(name):
        raise importlib.metadata.PackageNotFoundError(name)

    compiling.triton_version.cache_clear()
    compiling.toolchain_digest.cache_clear()
    monkeypatch.setattr(importlib.metadata, "version", version)
    with pytest.raises(OptionError, match=r"needs Triton.*\[cuda\]"):
        CudaTarget(HOPPER)
    with pytest.raises(OptionError, match=r"sm_12.*sm_87"):
        gpu_named("sm_12")
