import pytest

from tests.support.random_graphs import check_seed
from tests.support.special_graphs import TOGETHER, judge


@pytest.mark.parametrize("seed", range(200))
def test_a_random_graph_matches_onnxruntime(seed):
    check_seed(seed)


@pytest.mark.usefixtures("cuda")
@pytest.mark.parametrize("seed", range(200, 208))
def test_a_random_graph_matches_onnxruntime_on_the_gpu(seed):
    check_seed(seed, "cuda")


def check_special_values(first, device):
    faults, judged = judge(range(first, first + TOGETHER), device)
    assert not faults
    assert judged.mean() > 0.9


@pytest.mark.parametrize("first", range(0, 200, TOGETHER))
def test_random_graphs_keep_special_values_and_exact_cancellation(first):
    check_special_values(first, "cpu")


@pytest.mark.usefixtures("cuda")
def test_random_graphs_keep_special_values_and_exact_cancellation_on_the_gpu():
    check_special_values(200, "cuda")
