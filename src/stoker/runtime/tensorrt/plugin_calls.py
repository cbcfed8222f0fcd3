"""Running a Python plugin in the middle of an engine, from the record that the build left of it."""

import base64
import contextlib
import json
from typing import Any, Dict, Iterator, List, Sequence

import numpy as np

from ..abi import Word
from ..errors import RunError, StokerError
from ..host_calls import ON_ADDRESSES, PLUGIN_CALL
from ..program import Program
from ..state import State
from ..tensors import RawTensor
from .buffers import Block
from .dtypes import from_numpy_dtype
from .enums import PluginCapabilityType, PluginFieldType, TensorRTPhase
from .plugins import DynamicPluginTensorDesc, PluginField, PluginFieldCollection, PluginTensorDesc, get_plugin_registry


@contextlib.contextmanager
def blaming(name: str, error_class: Any = RunError) -> Iterator[None]:
    """Turns what a plugin raises into an error that names it."""
    try:
        yield
    except StokerError:
        raise
    except Exception as error:
        raise error_class(f"the plugin '{name}' raised {type(error).__name__}: {error}") from error


def record_of(plugin: Any) -> str:
    """All that is needed to create the plugin again, as JSON."""
    core, runtime = map(plugin.get_capability_interface, (PluginCapabilityType.CORE, PluginCapabilityType.RUNTIME))
    fields = [
        [field.name, int(field.type), field.data.dtype.str, base64.b64encode(field.data.tobytes()).decode()]
        for field in runtime.get_fields_to_serialize() or ()
    ]
    return json.dumps([core.plugin_name, core.plugin_version, core.plugin_namespace, fields])


def _creator_for(record: str) -> Any:
    name, version, namespace, _ = json.loads(record)
    creator = get_plugin_registry().get_creator(name, version, namespace)
    if creator is None:
        raise RunError(
            f"the engine uses the plugin '{name}' (version {version}, namespace '{namespace}'), whose creator is not "
            "registered. Call get_plugin_registry().register_creator(...) for it first."
        )
    return creator


def recreate(record: str) -> Any:
    name, _, _, encoded = json.loads(record)
    fields = PluginFieldCollection(
        PluginField(field, np.array(bytearray(base64.b64decode(data)), np.uint8).view(dtype), PluginFieldType(kind))
        for field, kind, dtype, data in encoded
    )
    return _creator_for(record).create_plugin(name, fields, TensorRTPhase.RUNTIME)


def check_plugins(program: Program) -> None:
    for call in program.details["calls"]:
        if call["name"] == PLUGIN_CALL:
            _creator_for(call["attributes"]["record"])


class _Instance:
    """One plugin in one context."""

    def __init__(self, record: str, tactic: int) -> None:
        self._plugin = recreate(record)
        runtime = self._plugin.get_capability_interface(PluginCapabilityType.RUNTIME)
        attached = runtime.attach_to_context(None) or self._plugin
        self._runtime = attached.get_capability_interface(PluginCapabilityType.RUNTIME)
        if tactic:
            self._runtime.set_tactic(tactic)
        self._shapes: Any = None

    def run(self, state: State, inputs: Sequence[RawTensor], outputs: Sequence[RawTensor]) -> None:
        sides = inputs, outputs
        descriptors = [[PluginTensorDesc(each.shape, from_numpy_dtype(each.dtype)) for each in side] for side in sides]
        shapes = [each.shape for side in sides for each in side]
        if shapes != self._shapes:
            self._runtime.on_shape_change(*descriptors)
            self._workspace = Block(state.gpu, self._workspace_bytes(descriptors))
            self._shapes = shapes
        addresses = ([each.address for each in side] for side in sides)
        self._runtime.enqueue(*descriptors, *addresses, self._workspace.address, state.words[Word.STREAM])

    def _workspace_bytes(self, descriptors: List[List[PluginTensorDesc]]) -> int:
        build = self._plugin.get_capability_interface(PluginCapabilityType.BUILD)
        ranged = ([DynamicPluginTensorDesc(each, *[each.dims] * 3) for each in side] for side in descriptors)
        return int(build.get_workspace_size(*ranged) or 0) if hasattr(build, "get_workspace_size") else 0


def _call(
    state: State, number: int, inputs: Sequence[RawTensor], outputs: Sequence[RawTensor], attributes: Dict[str, Any]
) -> None:
    instances = state.call_data
    with blaming(attributes["name"]):
        if number not in instances:
            instances[number] = _Instance(attributes["record"], attributes["tactic"])
        instances[number].run(state, inputs, outputs)


ON_ADDRESSES[PLUGIN_CALL] = _call
