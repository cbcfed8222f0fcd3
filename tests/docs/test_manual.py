"""The manual's commands and code run as written, page by page, and its links lead somewhere.

A block that follows a comment such as `<!-- needs a GPU -->` is left out.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import stoker
from tests.support.detectors import planted
from tests.support.onnx_models import floats, parse

ROOT = Path(__file__).parents[2]
PAGES = sorted((ROOT / "docs").glob("*.md"))
BLOCK = re.compile(r"(<!-- needs [^>]*-->\s*)?^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
# Shell blocks become calls of this, so that a page's blocks share one folder and one namespace.
PREAMBLE = """
import atexit, subprocess
import numpy as np
import stoker

def shell(script):
    if not script.startswith("stoker serve"):
        return subprocess.run(["bash", "-e", "-c", script], check=True)
    server = subprocess.Popen(["bash", "-c", f"exec {script}"], stdout=subprocess.PIPE, text=True)
    atexit.register(server.terminate)
    assert any(line.startswith("Serving") for line in server.stdout)
"""


def script_of(page):
    blocks = ((language, code) for needs, language, code in BLOCK.findall(page.read_text()) if not needs)
    return [f"shell({code!r})\n" if kind == "sh" else code for kind, code in blocks if kind in ("sh", "python")]


@pytest.fixture
def users_folder(tmp_path):
    """A small classifier with its engine, a stand-in for DETR, and some photographs."""
    classifier = """(float[batch,3,224,224] image) => (float[batch,10] scores) {
        ["/stem/Conv"] a = Conv<strides=[8,8]>(image, stem)  ["/stem/Relu"] b = Relu(a)
        ["/body/Conv"] c = Conv<pads=[1,1,1,1]>(b, body)  ["/body/Relu"] d = Relu(c)
        ["/head/Pool"] e = GlobalAveragePool(d)  ["/head/Flatten"] f = Flatten(e)
        ["/head/Gemm"] scores = Gemm(f, head) }"""
    weights = {"stem": floats(16, 3, 8, 8) / 14, "body": floats(16, 16, 3, 3) / 12, "head": floats(16, 10) / 4}
    onnx.save(parse(classifier, opset=17, **weights), tmp_path / "model.onnx")
    onnx.save(parse(classifier, opset=17, **{name: -x for name, x in weights.items()}), tmp_path / "retrained.onnx")
    stoker.build(tmp_path / "model.onnx", optimization_level=0).save(tmp_path / "model.engine")
    head = {"logits": np.float32([[[4, 0, 0], [0, 0, 4]]]), "pred_boxes": np.full((1, 2, 4), 0.5, np.float32)}
    onnx.save(planted(head, {"id2label": '{"0": "cup", "1": "spoon"}'}), tmp_path / "detr.onnx")
    (tmp_path / "photos").mkdir()
    for seed, name in enumerate(["photo.jpg", "photos/coffee.jpg", *(f"photos/{number}.jpg" for number in range(7))]):
        blobs = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8)
        Image.fromarray(blobs).resize((320, 240)).save(tmp_path / name)
    return tmp_path


@pytest.mark.parametrize("page", [page for page in PAGES if script_of(page)], ids=lambda page: page.name)
def test_a_pages_blocks_run(page, users_folder):
    (users_folder / "page.py").write_text("\n".join([PREAMBLE, *script_of(page)]))
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    options = {"cwd": users_folder, "env": {**os.environ, "PATH": path}, "capture_output": True, "text": True}
    finished = subprocess.run([sys.executable, "page.py"], **options, timeout=900)
    assert finished.returncode == 0, finished.stdout[-2000:] + finished.stderr[-4000:]


@pytest.mark.parametrize("page", [ROOT / "README.md", *PAGES], ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for target, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text())):
        path = page.parent / target if target else page
        assert path.exists(), target
        if heading:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles], target
