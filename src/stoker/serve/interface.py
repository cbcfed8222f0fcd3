"""What a served model takes and gives: its engine's tensors, as its configuration narrows them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from stoker.runtime import Engine
from stoker.serve.config import Config
from stoker.serve.errors import RequestError
from stoker.serve.limits import Limits
from stoker.serve.rows import merges_rows, most_rows
from stoker.serve.schemas import DATA_TYPES
from stoker.serve.tensors import Signature, Tensors, WireTensor, decode_inputs

_LONGEST_ID = 128


@dataclass(frozen=True, slots=True)
class SequenceStep:
    """A request's place in a sequence. An `id` of 0 or "" stands for none."""

    id: int | str = 0
    is_first: bool = False
    is_last: bool = False

    def __post_init__(self) -> None:
        if not (len(self.id) <= _LONGEST_ID if isinstance(self.id, str) else 0 <= self.id < 2**64):
            raise RequestError(f"A sequence_id is an unsigned 64-bit integer, or at most {_LONGEST_ID} characters.")


@dataclass(slots=True)
class Inference:
    """An inference request, from either transport, that fits its model."""

    inputs: Tensors
    outputs: Sequence[str]
    timeout_microseconds: int
    """The client's own limit on the wait for a result; 0 for none."""
    step: SequenceStep = SequenceStep()


@dataclass(frozen=True)
class Interface:
    inputs: Mapping[str, Signature]
    outputs: Mapping[str, Signature]
    max_batch_size: int
    """What clients are told; 0 if the model has no batch axis."""
    refuses_larger_batches: bool = False

    @classmethod
    def of(cls, engine: Engine, limits: Limits, config: Config | None) -> "Interface":
        kept = engine.kept_names
        inputs, outputs = (
            {info.name: Signature.of(info.name, info.dtype, info.shape) for info in side if info.name not in kept}
            for side in (engine.inputs, engine.outputs)
        )
        merged = limits.max_batch_size if limits.max_batch_size > 1 and merges_rows(engine) else 0
        if config is None:
            return cls(inputs, outputs, merged and min(merged, most_rows(engine)))
        settings, tensors = config.settings, {**outputs, **inputs}
        if settings.HasField("sequence_batching") and not (config.state or engine.state):
            raise config.error("'sequence_batching' is not supported without state. List it there, or pass --state")
        if config.state and config.state != engine.state:
            raise config.error(f"the state is {config.state}, but the engine was built with {engine.state or 'none'}")
        batch = settings.max_batch_size
        if batch and any(each.shape[:1] not in ((-1,), (1,)) for each in inputs.values()):
            raise config.error(f"max_batch_size is {batch}, but not every input has a free first axis. Set it to 0")
        # Like Triton, take a model to have a batch axis unless the file says otherwise.
        listed = [each for each in (*settings.input, *settings.output) if each.name in tensors and each.dims]
        spells_every_axis = any(len(each.dims) == len(tensors[each.name].shape) for each in listed)
        if not settings.HasField("max_batch_size") and not spells_every_axis:
            batch = merged
        inputs |= {each.name: _narrowed(each, "input", inputs, bool(batch), config) for each in settings.input}
        chosen = {
            each.name: _narrowed(each, "output", outputs, bool(batch), config)
            for each in settings.output
            if each.name not in kept
        }
        return cls(inputs, chosen or outputs, batch and min(batch, most_rows(engine)), settings.max_batch_size > 0)

    def decode(
        self,
        tensors: Iterable[WireTensor],
        outputs: Iterable[str],
        timeout_microseconds: int,
        step: SequenceStep = SequenceStep(),
    ) -> Inference:
        """A request that names no output asks for them all."""
        wanted = list(dict.fromkeys(outputs))
        for name in wanted:
            if name not in self.outputs:
                raise RequestError(f"The model has no output '{name}'. Its outputs are {list(self.outputs)}.")
        inputs = decode_inputs(self.inputs, tensors)
        for name, array in inputs.items() if self.refuses_larger_batches else ():
            if len(array) > self.max_batch_size:
                raise RequestError(
                    f"Input '{name}' has a batch of {len(array)}; the model's max_batch_size is {self.max_batch_size}."
                )
        return Inference(inputs, wanted or list(self.outputs), timeout_microseconds, step)


def _narrowed(declared: Any, side: str, tensors: Mapping[str, Signature], has_batch: bool, config: Config) -> Signature:
    """The engine's tensor, with the sizes that the configuration fixes."""
    if declared.name not in tensors:
        raise config.error(f"the model has no {side} '{declared.name}'. Its {side}s are {list(tensors)}")
    tensor, where = tensors[declared.name], f"{side} '{declared.name}'"
    if declared.data_type and (given := DATA_TYPES[declared.data_type]) != f"TYPE_{tensor.datatype}":
        raise config.error(f"the data_type of {where} is {given}, but the model's is TYPE_{tensor.datatype}")
    if not declared.dims:
        return tensor
    dims = [-1] * has_batch + [*declared.dims]
    pairs = list(zip(dims, tensor.shape, strict=False))
    if len(dims) != len(tensor.shape) or any(size < -1 or -1 != size != own != -1 for size, own in pairs):
        raise config.error(
            f"the dims of {where}, {[*declared.dims]}, do not fit the model's {[*tensor.shape]}. "
            "They leave out the first axis if and only if max_batch_size is above 0"
        )
    return replace(tensor, shape=tuple(map(max, pairs)))
