"""Engines from PyTorch's modules and programs, and `torch.compile`'s backend, against eager PyTorch."""

import collections
import logging

import pytest

import stoker
from tests.support.onnx_models import floats, parse

torch = pytest.importorskip("torch")
pytest.importorskip("onnxscript")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
Pair = collections.namedtuple("Pair", "first second")


class Head(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.dense, self.norm = torch.nn.Linear(4, 3), torch.nn.BatchNorm1d(3)

    def forward(self, x, extra, doubled=False):
        y = self.norm(self.dense(x + extra["shift"] - extra["drop"])) * (1 + doubled)
        return {"y": y, "more": (y.argmax(1), None)}


def rows(count):
    return torch.randn(count, 4, device=DEVICE)


@pytest.fixture(autouse=True)
def _inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield
    torch.compiler.reset()


def compiled(model, **options):
    from stoker.torch import backend

    return torch.compile(model, backend=backend, options={"optimization_level": 0}, **options)


def test_an_engine_is_called_like_its_module():
    module, extra = Head().to(DEVICE).eval(), {"shift": rows(1), "drop": rows(1)}
    examples, shapes = (rows(1), extra, True), {"x": ((1, 4), (2, 4), (9, 4))}
    built = stoker.build(module, example_inputs=examples, shapes=shapes, optimization_level=0)
    engine, x = stoker.load(built.serialize()), rows(10)[::2]
    torch.testing.assert_close(engine(x, doubled=True, extra=dict(reversed(extra.items()))), module(x, extra, True))
    for wrong, words in [((x, extra, False), "doubled=True"), ((x,), "built for"), ((x.double(), extra, True), "to")]:
        with pytest.raises(stoker.InputError, match=words):
            engine(*wrong)
    module.dense.bias += 1
    report = stoker.verify(module, engine, example_inputs=examples)
    assert not report and "does NOT match PyTorch" in str(report)


def test_programs_and_their_files(tmp_path):
    class Split(torch.nn.Module):
        def forward(self, x):
            return [x.relu(), x.sum(1)]

    x = rows(2)
    program = torch.export.export(Split(), (x,))
    torch.export.save(program, tmp_path / "model.pt2")
    for source in (tmp_path / "model.pt2", torch.onnx.export(program, dynamo=True, verbose=False)):
        torch.testing.assert_close(stoker.build(source)(x), Split()(x))
    assert stoker.verify(program)


def test_a_named_tuple_and_a_size_that_depends_on_the_data():
    class Find(torch.nn.Module):
        def forward(self, x):
            return Pair(x[x > 0], x)

    engine, x = stoker.build(Find(), example_inputs=rows(2)), rows(2)
    assert isinstance(engine(x), Pair)
    torch.testing.assert_close(engine(x), Find()(x))


def test_any_engine_takes_tensors():
    engine = stoker.build(parse("(float[N,4] x) => (y) { y = Mul(x, w) }", w=floats(4)))
    x = rows(3)
    torch.testing.assert_close(engine(x), x * torch.from_numpy(floats(4)).to(DEVICE))


def test_what_cannot_be_built_is_explained():
    class Branching(torch.nn.Module):
        def forward(self, x):
            return x if x.sum() > 0 else -x

    for module, options, words in [
        (Branching(), {}, "example_inputs"),
        (Branching(), {"example_inputs": (rows(2),)}, "cannot export"),
        (torch.nn.BatchNorm1d(4).to(DEVICE), {"example_inputs": (rows(2),)}, r"eval\(\)"),
    ]:
        with pytest.raises(stoker.StokerError, match=words):
            stoker.build(module, **options)


def test_the_backend_follows_sizes_and_graph_breaks(caplog):
    dense = torch.nn.Linear(4, 4).to(DEVICE)

    def model(x):
        y = dense(x).reshape(x.shape[0], 2, 2)
        return y.tanh() if y.sum() > -1e9 else y

    fast = compiled(model, dynamic=True)
    with caplog.at_level(logging.WARNING, "stoker"):
        for count in (2, 5, 3):
            torch.testing.assert_close(fast(x := rows(count)), model(x))
    assert "itself" not in caplog.text


def test_the_backend_never_answers_with_old_weights(caplog):
    first, second = (torch.nn.Linear(4, 3).to(DEVICE) for _ in range(2))
    fast, x = compiled(lambda dense, x: dense(x)), rows(2)
    for change in (list, lambda: first.weight.data[1, 2].add_(1), lambda: first.weight.mul_(2), list):
        change()
        torch.testing.assert_close(fast(first, x), first(x))
    torch.testing.assert_close(fast(second, x), second(x))
    assert "itself" not in caplog.text


def test_weights_that_numpy_shares_are_watched_too():
    from stoker.torch.watching import Watch

    array = floats(100)
    watch = Watch(weights := [torch.from_numpy(array), torch.ones(3)])
    assert watch.holds(weights)
    array *= 2
    assert not watch.holds(weights)


def test_the_backend_leaves_gradients_and_mutation_to_pytorch(caplog):
    dense, x = torch.nn.Linear(4, 3).to(DEVICE), rows(2)
    with torch.enable_grad():
        compiled(dense)(x).sum().backward()
    torch.testing.assert_close(dense.weight.grad, x.sum(0).expand(3, 4))
    total = torch.zeros_like(x)
    assert torch.equal(compiled(lambda total, x: total.add_(x) * 2)(total, x), 2 * x) and torch.equal(total, x)
    assert "needs gradients" in caplog.text and "as it runs" in caplog.text
