"""Calling a user's Python function in the middle of a run."""

from typing import Any, Callable, Dict

import numpy as np

from .abi import Word
from .errors import RunError, StokerError
from .program import Program
from .state import State
from .tensors import locate

PLUGIN_CALL = "tensorrt.plugin"

REGISTERED: Dict[str, Callable[..., Any]] = {}
"""The callbacks of `stoker.register_operator`, for every engine in the process."""

ON_ADDRESSES: Dict[str, Callable[..., None]] = {}
"""Functions that work on tensors where they lie: `function(state, number, inputs, outputs, attributes)`."""


def call_host(program: Program, state: State, number: int, *_: int) -> None:
    call = program.details["calls"][number]
    words, name = state.words, call["name"]
    stream = words[Word.STREAM]
    inputs, outputs = ([locate(words, place, program.gpu) for place in call[side]] for side in ("inputs", "outputs"))
    if name in ON_ADDRESSES:
        ON_ADDRESSES[name](state, number, inputs, outputs, call["attributes"])
        return
    function = program.settings.callbacks.get(name, REGISTERED.get(name))
    if function is None:
        raise RunError(
            f"the engine calls the Python function '{name}', which this process has not been given.\n"
            "  Call `stoker.register_operator` for it first, as the process that built the engine did."
        )
    arguments = [tensor.read(stream) for tensor in inputs]
    try:
        results = [np.asarray(result) for result in function(*arguments, **call["attributes"])]
    except StokerError:
        raise
    except Exception as error:
        raise RunError(f"the Python function '{name}' raised {type(error).__name__}: {error}") from error
    found, expected = [result.shape for result in results], [tensor.shape for tensor in outputs]
    if found != expected:
        raise RunError(f"the Python function '{name}' returned shapes {found}, and should return {expected}.")
    for position, tensor in enumerate(outputs):
        tensor.write(results[position], stream)
