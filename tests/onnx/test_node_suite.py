"""ONNX's own node tests, through real engines: on the CPU, and on the GPU where there is one.

They are independent, so `pytest -n auto` shares them out. `-k cpu` or `-k cuda` picks a target.
"""

import pytest

from stoker.runtime.cuda import find_gpu
from tests.support import node_suite
from tests.support.onnx_models import build

TARGETS = ["cpu"] if find_gpu() is None else ["cpu", "cuda"]


def _marked(target, name):
    reason = node_suite.KNOWN_FAILURES.get(name)
    return pytest.param(target, name, marks=[pytest.mark.xfail(reason=reason, raises=AssertionError)] if reason else [])


@pytest.mark.parametrize(("target", "name"), [_marked(each, name) for each in TARGETS for name in node_suite.cases()])
def test_node(target, name):
    case = node_suite.cases()[name]
    node_suite.check(case, build(case.model, device=target, threads=1).run)


def test_known_failures_are_in_scope_and_few():
    known = node_suite.KNOWN_FAILURES
    assert known.keys() <= node_suite.cases().keys()
    assert len(known) <= 0.03 * len(node_suite.cases())
