"""What TensorRT's API says of an engine's inputs and outputs."""

from typing import Any, Dict, List, NamedTuple, Optional, Tuple

from ..abi import DECIDES_SHAPES, UNKNOWN
from ..engine import Engine
from ..errors import EngineFileError, InputError, ProfileError, StokerError
from ..signature import unknown_name
from ..tables import Shape, TensorInfo
from .dtypes import from_numpy_dtype
from .enums import DataType, ProfilingVerbosity, TensorFormat
from .layouts import LAYOUTS, Layout

HEADER_KEY = "tensorrt"
"""The entry of an engine's header in which `Builder` keeps what only this API needs."""


class Binding(NamedTuple):
    """`shape` is the API's. The engine's own has any implicit batch in front, and its axes in the order of memory."""

    name: str
    dtype: DataType
    shape: Shape
    is_input: bool
    is_shape_input: bool
    format: TensorFormat
    channels: int  # Only where the format pads them.
    is_batched: bool

    @property
    def layout(self) -> Layout:
        return LAYOUTS[self.format]

    @property
    def is_dynamic(self) -> bool:
        return UNKNOWN in self.shape

    def to_engine(self, shape: Shape, batch_size: int) -> Shape:
        return (batch_size,) * self.is_batched + self.layout.stored(shape)

    def from_engine(self, shape: Shape) -> Shape:
        return self.layout.spelled(shape[self.is_batched :], self.channels)


class Description:
    """Engines from `stoker.build` are described too, with TensorRT's defaults."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.program = engine._loaded()
        self.notes: Dict[str, Any] = engine.header.get(HEADER_KEY, {})
        self.verbosity = ProfilingVerbosity(self.notes.get("verbosity", 0))
        self.profile_values: List[Dict[str, List[List[int]]]] = self.notes.get("profile_values", [])
        self.profile_count = max(len(engine.profiles), len(self.profile_values), 1)
        self.max_batch_size: Optional[int] = self.notes.get("max_batch_size")
        """The most rows that `execute` may ask for, or None if the batch is among the shapes."""
        inputs = [self._input(tensor, flags) for tensor, flags in zip(engine.inputs, self.program.code.tensor_flags)]
        self.bindings = inputs + [self._binding(tensor, False, False) for tensor in engine.outputs]
        self._by_name = {binding.name: binding for binding in self.bindings}
        if len(self._by_name) < len(self.bindings):
            raise EngineFileError(
                "an output of the engine has the name of an input, and TensorRT's API tells tensors apart by name. "
                "Build it with `trt.Builder` or stoker-exec, or run it with `stoker.load`."
            )

    def _input(self, tensor: TensorInfo, flags: int) -> Binding:
        declared = self.notes.get("shape_inputs", {}).get(tensor.name)
        binding = self._binding(tensor, True, declared is not None or bool(flags & DECIDES_SHAPES))
        return binding if declared is None else binding._replace(dtype=DataType(declared))

    def _binding(self, tensor: TensorInfo, is_input: bool, is_shape_input: bool) -> Binding:
        try:
            dtype = from_numpy_dtype(tensor.dtype)
        except ValueError as error:
            advice = "Build the engine with `trt.Builder` or stoker-exec, which convert it."
            raise StokerError(f"tensor '{tensor.name}' cannot be bound. {error} {advice}") from None
        shape = tuple(UNKNOWN if isinstance(size, str) else size for size in tensor.shape)
        layout = TensorFormat(self.notes.get("formats", {}).get(tensor.name, 0))
        channels = self.notes.get("channels", {}).get(tensor.name, 0)
        is_batched = (self.max_batch_size or 1) > 1 and tensor.name not in self.notes["broadcast"]
        binding = Binding(tensor.name, dtype, shape, is_input, is_shape_input, layout, channels, is_batched)
        return binding._replace(shape=binding.from_engine(shape))

    def find(self, name: str) -> Optional[Binding]:
        return self._by_name.get(name)

    def named(self, name: str) -> Binding:
        if not isinstance(name, str):
            raise TypeError(f"A tensor's name must be str, not {type(name).__name__}.")
        if name not in self._by_name:
            raise unknown_name(name, "tensor", self.engine.inputs + self.engine.outputs)
        return self._by_name[name]

    @property
    def binding_count(self) -> int:
        return len(self.bindings) * self.profile_count

    def binding_name(self, index: int) -> str:
        profile, number = divmod(index, len(self.bindings))
        return self.bindings[number].name + (f" [profile {profile}]" if profile else "")

    def binding_index(self, name: str) -> int:
        return next((index for index in range(self.binding_count) if self.binding_name(index) == name), -1)

    def bound(self, binding: Any) -> Binding:
        """The tensor behind a binding's index or name, in whichever profile."""
        index = self.binding_index(binding) if isinstance(binding, str) else int(binding)
        if 0 <= index < self.binding_count:
            return self.bindings[index % len(self.bindings)]
        if isinstance(binding, str):
            return self.named(binding)
        raise InputError(f"there is no binding {index}: the engine has {self.binding_count}.")

    def check_profile(self, profile: int) -> None:
        if not 0 <= profile < self.profile_count:
            raise ProfileError(f"there is no optimization profile {profile}: the engine has {self.profile_count}.")

    def input_range(self, binding: Binding, profile: int) -> Tuple[Shape, ...]:
        """Scripts size buffers by the greatest shape, so an input with no profile reports the one it is tuned for."""
        self.check_profile(profile)
        profiles = self.engine.profiles
        if profile < len(profiles) and binding.name in profiles[profile]:
            return tuple(map(binding.from_engine, profiles[profile][binding.name]))
        if not binding.is_dynamic:
            return (binding.shape,) * 3
        usual = binding.from_engine(tuple(self.engine.header["usual_shapes"][binding.name]))
        return tuple(1 if size == UNKNOWN else size for size in binding.shape), usual, usual

    def value_range(self, name: str, profile: int) -> List[List[int]]:
        self.check_profile(profile)
        return self.profile_values[profile].get(name, []) if profile < len(self.profile_values) else []
