"""Each allocation, copy, launch and callback fails in turn."""

import gc
import itertools

import numpy as np
import pytest

from stoker.runtime import DeviceError, RunError, StokerError
from stoker.runtime.host import HostMemory
from tests.support import plan_models as models
from tests.support.plans import Machine, engine_file

CASES = {
    "layers": {"x": np.ones((3, 8), np.float32)},
    "positives": {"x": np.array([1, -2, 3], np.float32)},
    "doubling": {"x": np.ones(2, np.float32), "least": 20},
    "calling": {"x": np.ones(3, np.float32)},
}
# Releasing cannot be made to fail without leaking what was to be released.
RELEASING = ("Free", "Destroy", "Unload", "Pop", "GetErrorName", "CaptureMode")
# Where one of these fails, the plan has another way.
AVOIDABLE = ("cuGraphCreate", "cuGraphAdd", "cuGraphNodeGetType", "cuGraphInstantiate")


class Saboteur(HostMemory):
    """Fails the event of one number."""

    def __init__(self, victim):
        self.victim, self.events, self.blocks, self.struck = victim, 0, set(), None

    def strikes(self, name):
        self.events += 1
        if self.events == self.victim:
            self.struck = name
        return self.events == self.victim

    def allocate(self, count):
        if self.strikes("allocate"):
            raise RunError("injected")
        address = super().allocate(count)
        self.blocks.add(address)
        return address

    def free(self, address, count):
        self.blocks.remove(address)
        super().free(address, count)

    def driver_call(self, name):
        return 2 if not any(word in name for word in RELEASING) and self.strikes(name) else 0

    def shift(self, x, by):
        if self.strikes("callback"):
            raise ZeroDivisionError
        return [x + by]


def survives(machine, file, inputs, expected, saboteur):
    """Returns how many attempts failed, of a load and three runs that are each repeated until they succeed."""
    engine, failures, runs = None, 0, 0
    while runs < 3:
        try:
            engine = engine or machine.load(file, memory=saboteur, callbacks={"shift": saboteur.shift})
            results = engine.run(inputs)
        except StokerError:
            failures += 1
            assert failures == 1
        else:
            runs += 1
            np.testing.assert_equal(results, expected)
    saboteur.victim = None
    return failures


@pytest.mark.parametrize("name", CASES)
def test_every_fault_is_survived(machine, name, record_property):
    file = engine_file(getattr(models, name)(), machine.device)
    expected = machine.load(file, callbacks={"shift": Saboteur(0).shift}).run(CASES[name])
    for victim in itertools.count(1):
        saboteur = Saboteur(victim)
        if machine.fake:
            machine.fake.fail = saboteur.driver_call
        failures = survives(machine, file, CASES[name], expected, saboteur)
        if saboteur.blocks or (machine.fake and machine.fake.live):
            gc.collect()
        assert not saboteur.blocks and not (machine.fake and machine.fake.live), saboteur.struck
        if saboteur.struck is None:
            break
        assert failures or saboteur.struck.startswith(AVOIDABLE), saboteur.struck
    assert victim > 1
    record_property("faults", victim - 1)


def test_a_lost_context_is_reported_by_every_call():
    machine = Machine("cuda")
    engine = machine.engine(models.layers())
    engine.run(CASES["layers"])
    machine.fake.fail = lambda name: 0 if "Ctx" in name or "Error" in name else 700
    for _ in range(3):
        with pytest.raises(DeviceError, match="lost for good"):
            engine.run(CASES["layers"])


def test_a_fault_in_a_context_poisons_the_outputs_and_is_reported_once(machine):
    context = machine.engine(models.lookup(2)).create_context()
    ids, rows = np.array([1, 100]), np.zeros((2, 4), np.float32)
    context.set_address("ids", ids.ctypes.data)
    context.set_address("y0", rows.ctypes.data)
    with pytest.raises(RunError, match="range"):
        context.enqueue()  # A GPU's fault is found after this call has returned,
        ids[1] = 2
        context.enqueue()  # and so is reported by this one.
    assert np.isnan(rows).all()
    ids[1] = 2
    context.enqueue()
    np.testing.assert_array_equal(rows, models.TABLE[1:3])
