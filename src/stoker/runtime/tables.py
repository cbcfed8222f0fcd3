"""The binary tables of an engine file, which hold all that a runtime needs without JSON.

A table is a row of little-endian 64-bit integers and byte strings. A string is its length, its bytes, and one to eight
zero bytes that align what follows. A list is its length and then its items.
"""

import struct
from typing import Any, Callable, Dict, List, NamedTuple, Set, Tuple, TypeVar, Union

import numpy as np

from .abi import UNKNOWN
from .errors import EngineFileError, StokerError

Shape = Tuple[int, ...]
Profile = Dict[str, Tuple[Shape, Shape, Shape]]
Item = TypeVar("Item")

_NUMPY_TYPES = frozenset(
    ["bool", "float16", "float32", "float64", "complex64", "complex128"]
    + [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
)

RANK_SUFFIX = " (rank)"
"""An output whose rank varies is given leading axes of length 1, and a second output, so named, holds its own rank."""

LENGTH_SUFFIX = " (length)"
"""A tensor so named has no elements. Its last axis is the length of the caches whose `Link` names it."""
UNDO_SUFFIX = " (undo)"
"""An output so named has an int64 for each element that a step overwrites, or -1."""
NEXT_TOKEN = "next_token"
CACHE_FLAG = "use_cache_branch"
"""The input of a merged export that a sequence sets by itself."""


class TensorInfo(NamedTuple):
    """An input or output. A free axis is given by its name."""

    name: str
    dtype: np.dtype
    shape: Tuple[Union[int, str], ...]


class Target(NamedTuple):
    """Machine code, and what it needs of a machine."""

    abi: int
    name: str
    device: str
    machine: str  # The host's architecture: "x86_64" or "aarch64".
    features: Tuple[str, ...]  # Of the host's processor, as /proc/cpuinfo spells them.
    sm: int  # The GPU's compute capability, such as 90; 0 for a CPU.
    code: bytes  # An encoded `Code`, if `abi` is this runtime's.


class Link(NamedTuple):
    """An output that feeds the next step's input. Tensors are numbered, the inputs first, and -1 stands for none."""

    input: int
    output: int
    undo: int
    length: int  # The input that says how much of `axis` is in use.
    axis: int
    dtype: str  # The model's type for it. The engine may store a narrower one.
    starts: Tuple[Tuple[int, int], ...]  # For each axis an `abi.Start` and a size, or another input and its axis.


class Directory(NamedTuple):
    """The part of the tables that is the same for every ABI."""

    inputs: Tuple[TensorInfo, ...]
    outputs: Tuple[TensorInfo, ...]
    profiles: Tuple[Profile, ...]
    targets: Tuple[Target, ...]
    metadata: Tuple[Tuple[str, str], ...] = ()  # The first release's directories end before these.
    labels: Tuple[str, ...] = ()
    links: Tuple[Link, ...] = ()
    capacity: int = 0  # A sequence's, unless it is given another.


class Kernel(NamedTuple):
    """A function of the objects, or a GPU kernel if it has PTX."""

    name: str
    cubin: bytes = b""
    ptx: bytes = b""
    shared_bytes: int = 0


class Message(NamedTuple):
    """Why a plan may fail. In the text, a number between the bytes 1 and 2 stands for that word of the state."""

    blames_input: int
    text: str


class Pick(NamedTuple):
    """Which of a layer's runners-up runs, counted from 1, or 0 for none. The runtime sets the word in every state."""

    word: int
    value: int
    layer: int
    runners_up: int


class Code(NamedTuple):
    state_words: int
    tensor_flags: Tuple[int, ...]
    pool: bytes  # The thread pool's object, of which a process loads only one.
    objects: Tuple[bytes, ...]
    kernels: Tuple[Kernel, ...]
    messages: Tuple[Message, ...]
    picks: Tuple[Pick, ...]
    details: bytes  # JSON that locates the tensors of layers and host calls in the state.


def linked_tensors(directory: Directory) -> Set[int]:
    """The numbers of the tensors that a sequence keeps by itself."""
    return {number for link in directory.links for number in link[:3] if number >= 0}


def seen_tensors(directory: Directory) -> Dict[int, TensorInfo]:
    """By number, the model's own inputs and outputs, as it declares them."""
    tensors = directory.inputs + directory.outputs
    seen, lengths = dict(enumerate(tensors)), {link.input: link for link in directory.links}
    for link in directory.links:
        seen.pop(link.undo, None)
        counters = lengths[link.length][:2] if link.length >= 0 else (-1, -1)
        for number, counter in zip(link[:2], counters):
            name, _, shape = tensors[number]
            if counter >= 0:
                shape = shape[: link.axis] + tensors[counter].shape[-1:] + shape[link.axis + 1 :]
            seen[number] = TensorInfo(name, dtype_named(link.dtype), shape)
    hidden = {number for link in directory.links if link.length >= 0 for number in lengths[link.length][:2]}
    return {number: tensor for number, tensor in seen.items() if number not in hidden}


def dtype_named(name: str) -> np.dtype:
    if name in _NUMPY_TYPES:
        return np.dtype(name)
    try:
        import ml_dtypes
    except ImportError:
        raise StokerError(f"tensors of type {name} need the ml_dtypes package: pip install ml_dtypes") from None
    scalar = getattr(ml_dtypes, name, None)
    if not (isinstance(scalar, type) and issubclass(scalar, np.generic)):
        raise EngineFileError(f"the engine has a tensor of the unknown type {name!r}.")
    return np.dtype(scalar)


def poison_value(dtype: np.dtype) -> np.ndarray:
    """What fills the outputs of a failed run: NaN, or the integer furthest from zero, or else zero."""
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        return np.array(limits.min if dtype.kind == "i" else limits.max, dtype)
    return np.array(np.nan if "float" in dtype.name or dtype.kind == "c" else 0, np.float32).astype(dtype)


def _encode(value: Any) -> bytes:
    """Encodes an integer, a string, a list, or a tuple, whose fields follow each other with no count."""
    if isinstance(value, str):
        value = value.encode()
    if isinstance(value, bytes):
        return _encode(len(value)) + value + bytes(8 - len(value) % 8)
    if isinstance(value, list):
        return _encode(len(value)) + _encode(tuple(value))
    if isinstance(value, tuple):
        return b"".join(map(_encode, value))
    return struct.pack("<q", value)


class _Cursor:
    def __init__(self, data: bytes) -> None:
        self._data = data
        self._position = 0

    def _take(self, count: int) -> bytes:
        if not 0 <= count <= len(self._data) - self._position:
            raise EngineFileError("the engine file is damaged: a table runs past its end. Build it again.")
        self._position += count
        return self._data[self._position - count : self._position]

    @property
    def is_at_end(self) -> bool:
        return self._position == len(self._data)

    def integer(self) -> int:
        return int.from_bytes(self._take(8), "little", signed=True)

    def blob(self) -> bytes:
        data = self._take(self.integer())
        self._take(8 - len(data) % 8)
        return data

    def text(self) -> str:
        return self.blob().decode(errors="replace")

    def many(self, read: Callable[[], Item]) -> Tuple[Item, ...]:
        return tuple(read() for _ in range(self.integer()))


def encode_directory(directory: Directory) -> bytes:
    def tensor(info: TensorInfo) -> Tuple[Any, ...]:
        axes = [(UNKNOWN, size) if isinstance(size, str) else (size, "") for size in info.shape]
        return info.name, info.dtype.name, poison_value(info.dtype).tobytes(), axes

    numbers = {info.name: number for number, info in enumerate(directory.inputs)}
    profiles = [
        [(numbers[name], list(zip(*bounds))) for name, bounds in profile.items()] for profile in directory.profiles
    ]
    targets = [(*target[:4], list(target.features), target.sm, target.code) for target in directory.targets]
    inputs, outputs = list(map(tensor, directory.inputs)), list(map(tensor, directory.outputs))
    links = [(*link[:-1], list(map(tuple, link.starts))) for link in directory.links]
    later = list(directory.metadata), list(directory.labels), links, directory.capacity
    return _encode((inputs, outputs, profiles, targets, *later))


def decode_directory(data: bytes) -> Directory:
    cursor = _Cursor(data)
    integer, blob, text, many = cursor.integer, cursor.blob, cursor.text, cursor.many

    def axis() -> Union[int, str]:
        size, name = integer(), text()
        return name if size < 0 else size

    def tensor() -> TensorInfo:
        name, dtype, _poison = text(), text(), blob()
        return TensorInfo(name, dtype_named(dtype), many(axis))

    def bounds() -> Tuple[str, Tuple[Shape, Shape, Shape]]:
        number, axes = integer(), many(lambda: (integer(), integer(), integer()))
        if not 0 <= number < len(inputs) or len(axes) != len(inputs[number].shape):
            raise EngineFileError("the engine file is damaged: a profile fits no input. Build it again.")
        least, best, most = (tuple(sizes[which] for sizes in axes) for which in range(3))
        return inputs[number].name, (least, best, most)

    def link() -> Link:
        numbers = integer(), integer(), integer(), integer(), integer()
        return Link(*numbers, text(), many(lambda: (integer(), integer())))

    inputs, outputs = many(tensor), many(tensor)
    profiles = many(lambda: dict(many(bounds)))
    targets = many(lambda: Target(integer(), text(), text(), text(), many(text), integer(), blob()))
    if cursor.is_at_end:
        return Directory(inputs, outputs, profiles, targets)
    metadata, labels = many(lambda: (text(), text())), many(text)
    directory = Directory(inputs, outputs, profiles, targets, metadata, labels, many(link), integer())
    if not all(_fits(each, directory) for each in directory.links):
        raise EngineFileError("the engine file is damaged: its state does not fit its tensors. Build it again.")
    return directory


def _fits(link: Link, directory: Directory) -> bool:
    inputs, tensors = directory.inputs, directory.inputs + directory.outputs
    if not (0 <= link.input < len(inputs) <= link.output < len(tensors)):
        return False
    past, present, counted = tensors[link.input], tensors[link.output], [each.input for each in directory.links]
    return (
        (past.dtype, len(past.shape), len(link.starts)) == (present.dtype, len(present.shape), len(past.shape))
        and (link.undo == -1 or len(inputs) <= link.undo < len(tensors))
        and (link.length == -1 or (link.length in counted and 0 <= link.axis < len(past.shape)))
        and all(at >= 0 and (x < 0 or (x < len(inputs) and at < len(inputs[x].shape))) for x, at in link.starts)
    )


def encode_code(code: Code) -> bytes:
    fields: List[Any] = [list(field) if isinstance(field, tuple) else field for field in code]
    return _encode(tuple(fields))


def decode_code(data: bytes) -> Code:
    cursor = _Cursor(data)
    integer, blob, text, many = cursor.integer, cursor.blob, cursor.text, cursor.many
    return Code(
        state_words=integer(),
        tensor_flags=many(integer),
        pool=blob(),
        objects=many(blob),
        kernels=many(lambda: Kernel(text(), blob(), blob(), integer())),
        messages=many(lambda: Message(integer(), text())),
        picks=many(lambda: Pick(integer(), integer(), integer(), integer())),
        details=blob(),
    )
