"""A process may fork while another of its threads builds an engine."""

import subprocess
import sys
from pathlib import Path

import pytest

# The builder stops for a while at the place under test, and the main thread forks just then.
SCRIPT = """
import faulthandler, fcntl, os, signal, sys, threading, time
import stoker
from tests.support.onnx_models import build, floats, parse

faulthandler.dump_traceback_later(100, exit=True)
place, cache = sys.argv[1:]
model, arrived = parse("(float[N] x) => (float[N] y) { y = Neg(x) }"), threading.Event()

def linger(frame, event, argument):
    callers = [frame.f_back.f_code.co_name, frame.f_code.co_name]
    is_there = {
        "import": event == "call" and frame.f_globals["__name__"] == "stoker.ir.sizes",
        "llvm": event == "return" and callers == ["__call__", "__enter__"],
        "cached property": event == "call" and callers[0] == "__get__" and "stoker" in frame.f_code.co_filename,
        "timing cache": event == "c_return" and argument is fcntl.flock,
    }[place]
    if is_there:
        sys.setprofile(None)
        arrived.set()
        time.sleep(0.3)

def first_build():
    if place != "import":
        import stoker.compiler.pipeline
    sys.setprofile(linger)
    build(model, timing_cache=cache)

builder = threading.Thread(target=first_build)
builder.start()
arrived.wait()
if os.fork() == 0:
    signal.alarm(60)
    os._exit(int(build(model, timing_cache=cache).run({"x": floats(3)})["y"][0] != -floats(3)[0]))
builder.join()
sys.exit(os.wait()[1] != 0)
"""


@pytest.mark.parametrize("place", ["import", "llvm", "cached property", "timing cache"])
def test_the_child_can_build(place, tmp_path):
    command = [sys.executable, "-c", SCRIPT, place, tmp_path / "timings.json"]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2])
