"""The C runtime, compiled, and behind `run(inputs)` like an engine."""

import ctypes
import functools
import shutil
import subprocess
import tempfile
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import numpy as np
import pytest

from stoker import bundle
from stoker.runtime import InputError, RunError
from stoker.runtime.engine_file import save_atomically
from stoker.runtime.tables import linked_tensors
from tests.support.plans import Machine, pretend_cuda

SOURCES = Path(bundle.__file__).parent / "c"
STRICT = ["-Wall", "-Wextra", "-Werror", "-pedantic", "-pthread"]
_FOLDER = tempfile.TemporaryDirectory()


def tool(name):
    return shutil.which(name) or pytest.skip(f"needs {name}")


@functools.cache
def compiled(compiler, *arguments):
    output = Path(tempfile.mkdtemp(dir=_FOLDER.name)) / "program"
    done = subprocess.run([tool(compiler), *STRICT, *arguments, "-ldl", "-o", output], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return output


def frame_loop(compiler="cc", *flags):
    return compiled(compiler, *(flags or ("-std=c99", "-O2")), SOURCES / "stoker.c", SOURCES / "frame_loop.c")


def run_frames(command, engine, inputs, folder, *options):
    """Runs the example on saved inputs, and returns its outputs."""
    folder.mkdir(exist_ok=True)
    engine.save(folder / "model.engine")
    for number, (name, array) in enumerate(inputs.items()):
        array.tofile(folder / f"input{number}")
        options += "--input", f"{name}={folder}/input{number}", "--shape", f"{name}={'x'.join(map(str, array.shape))}"
    arguments = [*command, folder / "model.engine", "--save", folder, *options, "--frames", "2"]
    done = subprocess.run(arguments, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    outputs = {}
    for number, line in enumerate(done.stdout.splitlines()[:-1]):
        name, _, described = line.rpartition(": ")
        dtype, shape = described.split(" ", 1)
        extents = [int(extent) for extent in shape[1:-1].split(",") if extent]
        outputs[name] = np.fromfile(folder / f"{number}.bin", dtype).reshape(extents)
    return outputs


@functools.cache
def _libraries(names):
    """The runtime, and a libcuda for it whose functions jump through a table."""
    parameters = ", ".join(f"long p{at}" for at in range(12))
    lines = [f"int (*table[{len(names)}])({parameters});"]
    lines += [
        f"int {name}({parameters}) {{ return table[{at}]({parameters.replace('long ', '')}); }}"
        for at, name in enumerate(names)
    ]
    source = Path(_FOLDER.name) / "driver.c"
    source.write_text("\n".join(lines) + "\n")
    driver = compiled("cc", "-shared", "-fPIC", source)
    library = ctypes.CDLL(compiled("cc", "-shared", "-fPIC", f'-DSTOKER_DRIVER="{driver}"', SOURCES / "stoker.c"))
    for name, result, arguments in (
        ("last_error", c_char_p, []),
        ("load", c_void_p, [c_char_p, c_int, c_int]),
        ("load_on_gpu", c_void_p, [c_char_p, c_int]),
        ("create_context", c_void_p, [c_void_p]),
        ("create_sequence", c_void_p, [c_void_p, c_int64]),
        ("reset", None, [c_void_p]),
        ("sequence_length", c_int64, [c_void_p]),
        ("free_context", None, [c_void_p]),
        ("free_engine", None, [c_void_p]),
        ("set_shape", c_int, [c_void_p, c_int, POINTER(c_int64), c_int]),
        ("get_shape", c_int, [c_void_p, c_int, POINTER(c_int64)]),
        ("set_address", c_int, [c_void_p, c_int, c_void_p, c_size_t]),
        ("write", c_int, [c_void_p, c_int, c_void_p, c_size_t, c_void_p]),
        ("read", c_int, [c_void_p, c_int, c_void_p, c_size_t, c_void_p]),
        ("seed", None, [c_void_p, c_int64]),
        ("enqueue", c_int, [c_void_p, c_void_p]),
    ):
        function = getattr(library, f"stoker_{name}")
        function.restype, function.argtypes = result, arguments
    return library, (c_void_p * len(names)).in_dll(ctypes.CDLL(driver), "table")


class CFailure(InputError, RunError):
    """C has only the message."""


class CEngine:
    def __init__(self, library, file, ordinal):
        self._library, self._directory, self._engine, self.context = library, file.directory, None, None
        with tempfile.NamedTemporaryFile() as saved:
            save_atomically(saved.name, file.chunks())
            path = saved.name.encode()
            self._engine = self.call("load", path, 0, 0) if ordinal is None else self.call("load_on_gpu", path, ordinal)
        self.context = self.call(
            *(("create_sequence", self._engine, 0) if file.directory.links else ("create_context", self._engine))
        )
        kept = linked_tensors(self._directory)
        tensors = enumerate(self._directory.inputs + self._directory.outputs)
        self._numbers = {number: tensor for number, tensor in tensors if number not in kept}
        self.inputs = [tensor for number, tensor in self._numbers.items() if number < len(self._directory.inputs)]

    def __del__(self):
        self._library.stoker_free_context(self.context)
        self._library.stoker_free_engine(self._engine)

    def call(self, name, *arguments):
        result = getattr(self._library, f"stoker_{name}")(*arguments)
        if result in (None, -1):
            raise CFailure(self._library.stoker_last_error().decode())
        return result

    def seed(self, number):
        self._library.stoker_seed(self.context, number)

    def run(self, inputs):
        for number, tensor in list(self._numbers.items())[: len(self.inputs)]:
            array = np.asarray(inputs[tensor.name], tensor.dtype, order="C")
            self.call("set_shape", self.context, number, array.ctypes.shape_as(c_int64), array.ndim)
            self.call("write", self.context, number, array.ctypes.data, array.nbytes, None)
        self.call("enqueue", self.context, None)
        results, shape = {}, (c_int64 * 32)()
        for number, tensor in list(self._numbers.items())[len(self.inputs) :]:
            rank = self.call("get_shape", self.context, number, shape)
            results[tensor.name] = array = np.empty(shape[:rank], tensor.dtype)
            self.call("read", self.context, number, array.ctypes.data, array.nbytes, None)
        return results


class CMachine(Machine):
    def __init__(self, device, fake=None):
        self.device, self.fake = device, fake or pretend_cuda()
        functions = vars(self.fake.library)
        self._library, table = _libraries(tuple(functions))
        table[:] = [ctypes.cast(function, c_void_p) for function in functions.values()]

    def load(self, file, ordinal=None):
        engine = CEngine(self._library, file, ordinal)
        engine.fake = self.fake  # Its callbacks must outlive the engine.
        return engine
