"""Recording the tactics of a build, and choosing them for another."""

import json

import numpy as np
import pytest

import stoker.tensorrt as trt
from tests.support.networks import Bench, classifier, random, run_model

IMAGE = random(1, 3, 8, 8)


class Selector(trt.IAlgorithmSelector):
    def __init__(self, choose):
        self.choose = choose

    def select_algorithms(self, context, choices):
        return self.choose(context.name, [each.algorithm_variant.tactic for each in choices])

    def report_algorithms(self, contexts, choices):
        self.taken = {at.name: each.algorithm_variant.tactic for at, each in zip(contexts, choices, strict=True)}


def bench_with(choose):
    bench = Bench().parse(classifier())
    bench.feeds["image"] = IMAGE
    bench.add_profile(image=[IMAGE.shape] * 3)
    bench.config.profiling_verbosity, bench.config.algorithm_selector = (
        trt.ProfilingVerbosity.DETAILED,
        Selector(choose),
    )
    return bench


def built_tactics(bench):
    text = bench.engine().create_engine_inspector().get_engine_information(trt.LayerInformationFormat.JSON)
    built = {layer["Name"]: int(layer["TacticValue"], 16) for layer in json.loads(text)["Layers"]}
    assert built.items() <= {name: n % 2**64 for name, n in bench.config.algorithm_selector.taken.items()}.items()
    return built


def test_the_selected_tactics_are_built_and_reported(on_each_device):
    usual = built_tactics(bench_with(lambda name, tactics: []))
    forced = bench_with(lambda name, tactics: [len(tactics) - 1])
    unusual = built_tactics(forced)
    assert unusual != usual
    recorded = forced.config.algorithm_selector.taken
    replay = bench_with(lambda name, tactics: [tactics.index(recorded[name])])
    assert built_tactics(replay) == unusual
    np.testing.assert_allclose(replay.run()[0], run_model(classifier(), {"image": IMAGE})[0], atol=1e-4)


@pytest.mark.parametrize("choose", [lambda *_: [99], lambda *_: [], lambda *_: 1 / 0])
def test_a_selection_that_cannot_be_met_fails_the_build(choose):
    bench = bench_with(choose)
    bench.config.set_flag(trt.BuilderFlag.REJECT_EMPTY_ALGORITHMS)
    assert bench.plan() is None and "conv1" in bench.logger.text
