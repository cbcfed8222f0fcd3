"""The bodies of HTTP inference requests and replies: JSON, the binary tensor extension, and compression."""

import asyncio
import json
import math
import zlib
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import orjson

from stoker.serve.errors import Cause, RequestError
from stoker.serve.interface import Inference, Interface, SequenceStep
from stoker.serve.models import Document, Model
from stoker.serve.tensors import DATATYPE_OF, Array, Tensors, WireTensor, refuse_unsupported

JSON_LENGTH_HEADER = "inference-header-content-length"

_WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}
_JSON_TYPES = {str: "a string", list: "an array", dict: "an object", int: "an integer", bool: "true or false"}

# Writing this many takes under a millisecond, after which other requests get their turn.
_VALUES_AT_A_TIME = 8192

T = TypeVar("T")
Piece = bytes | memoryview


@dataclass(slots=True)
class HttpInference:
    """An inference request, with the form that its reply should take."""

    inference: Inference
    id: str
    binary_outputs: Collection[str]


def too_large(limit: int) -> RequestError:
    return RequestError(f"The request is larger than the limit of {limit} bytes.", Cause.TOO_LARGE)


def parse_length(header: str, text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) <= 20):
        raise RequestError(f"The header {header} must be a number of bytes, not '{text}'.")
    return int(text)


def decompress(body: bytes, encoding: str, limit: int) -> bytes:
    """Never produces more than one byte over `limit`, however far the body would expand."""
    if encoding not in _WINDOW_BITS:
        raise RequestError(f"Content-Encoding '{encoding}' is not supported. Use gzip or deflate.")
    stream = zlib.decompressobj(_WINDOW_BITS[encoding])
    try:
        expanded = stream.decompress(body, limit + 1)
    except zlib.error as error:
        raise RequestError(f"The body is not valid {encoding} data: {error}.") from None
    if len(expanded) > limit:
        raise too_large(limit)
    if not stream.eof or stream.unused_data:
        raise RequestError(f"The body is not exactly one complete {encoding} stream.")
    return expanded


def choose_encoding(accepted: str) -> str | None:
    """The first compression that an Accept-Encoding header offers and does not rule out."""
    for offer in accepted.lower().replace(" ", "").split(","):
        encoding, _, weight = offer.partition(";q=")
        if encoding in _WINDOW_BITS and (not weight or weight.strip("0.")):
            return encoding
    return None


def compress(pieces: Iterable[Piece], encoding: str) -> list[Piece]:
    stream = zlib.compressobj(level=1, wbits=_WINDOW_BITS[encoding])
    return [*map(stream.compress, pieces), stream.flush()]


def json_length(body: bytes, header: str | None) -> int:
    length = len(body) if header is None else parse_length(JSON_LENGTH_HEADER, header)
    if length > len(body):
        raise RequestError(f"The header {JSON_LENGTH_HEADER} is {length}, but the body has only {len(body)} bytes.")
    return length


def parse_raw_request(interface: Interface, body: bytes) -> HttpInference:
    """Triton's raw binary request: only the bytes of a model's one input, for a batch of 1. The reply is binary."""
    if len(interface.inputs) != 1:
        raise RequestError(f"A raw binary request is for a model with one input, not {len(interface.inputs)}.")
    (tensor,) = interface.inputs.values()
    shape = [*tensor.shape]
    if interface.max_batch_size:
        shape[0] = 1
    if shape.count(-1) > 1:
        raise RequestError(f"A raw binary request has no shape, and input '{tensor.name}' has several free axes.")
    if -1 in shape:
        shape[shape.index(-1)] = len(body) // (-math.prod(shape) * tensor.dtype.itemsize or 1)
    inference = interface.decode([WireTensor(tensor.name, tensor.datatype, shape, memoryview(body))], (), 0)
    return HttpInference(inference, "", inference.outputs)


def parse_request(interface: Interface, body: bytes, offset: int) -> HttpInference:
    """Reads a body whose first `offset` bytes are JSON, followed by the binary inputs in their order."""
    document = _parse_json(body[:offset])
    inputs, rest = [], memoryview(body)[offset:]
    for entry in _field(document, "inputs", list, "the request"):
        tensor, rest = _parse_input(entry, rest)
        inputs.append(tensor)
    if rest:
        raise RequestError(f"The body has {len(rest)} bytes more than its inputs' binary_data_size add up to.")

    parameters = _field(document, "parameters", dict, "the request", {})
    binary_by_default = _field(parameters, "binary_data_output", bool, "the parameters", False)
    binary_outputs = {}
    for entry in _field(document, "outputs", list, "the request", []):
        name, options = _name_and_parameters(entry, "an output")
        binary_outputs[name] = _field(options, "binary_data", bool, f"output '{name}'", binary_by_default)
    kind: type[Any] = str if isinstance(parameters.get("sequence_id"), str) else int
    ends = (_field(parameters, key, bool, "the parameters", False) for key in ("sequence_start", "sequence_end"))
    step = SequenceStep(_field(parameters, "sequence_id", kind, "the parameters", 0), *ends)
    inference = interface.decode(inputs, binary_outputs, _field(parameters, "timeout", int, "the parameters", 0), step)
    in_binary = [name for name in inference.outputs if binary_outputs.get(name, binary_by_default)]
    return HttpInference(inference, _field(document, "id", str, "the request", ""), in_binary)


async def render_reply(model: Model, request: HttpInference, outputs: Tensors) -> tuple[list[Piece], dict[str, str]]:
    """Gives the pieces of the reply's body, and its headers."""
    document: Document = {"model_name": model.name, "model_version": model.version}
    if request.id:
        document["id"] = request.id
    text: list[Piece] = [orjson.dumps(document)[:-1], b',"outputs":[']
    binary: list[Piece] = []
    for number, (name, array) in enumerate(outputs.items()):
        entry: Document = {"name": name, "datatype": DATATYPE_OF[array.dtype], "shape": array.shape}
        text += [b"," * bool(number), orjson.dumps(entry)[:-1]]
        values = array.ravel()
        if name in request.binary_outputs:
            text.append(b',"parameters":{"binary_data_size":%d}}' % array.nbytes)
            binary.append(values.view(np.uint8).data)
            continue
        text.append(b',"data":[')
        for start in range(0, values.size, _VALUES_AT_A_TIME):
            if start:
                text.append(b",")
                await asyncio.sleep(0)
            text.append(_as_json(values[start : start + _VALUES_AT_A_TIME]))
        text.append(b"]}")
    text.append(b"]}")
    if not binary:
        return text, {"content-type": "application/json"}
    return text + binary, {"content-type": "application/octet-stream", JSON_LENGTH_HEADER: str(sum(map(len, text)))}


def _as_json(values: Array) -> bytes:
    """With commas between them, and no brackets."""
    if DATATYPE_OF[values.dtype] in ("FP16", "BF16"):
        values = values.astype(np.float32)
    text = orjson.dumps(values, option=orjson.OPT_SERIALIZE_NUMPY)[1:-1]
    if values.dtype.kind != "f" or b"null" not in text:
        return text
    # orjson writes null, where Triton's clients read NaN and Infinity.
    special = values[~np.isfinite(values)]
    words = np.where(np.isnan(special), b"NaN", np.where(special > 0, b"Infinity", b"-Infinity"))
    return bytes(text.replace(b"null", b"%b") % tuple(words.tolist()))


def _parse_json(text: bytes) -> object:
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        pass
    # Triton's clients write NaN and Infinity, which only the slower parser reads.
    try:
        document = json.loads(text)
        # It also lets through half a surrogate pair, which could not be sent back in a reply.
        json.dumps(document, ensure_ascii=False).encode()
    except (ValueError, RecursionError) as error:
        raise RequestError(f"The body is not valid JSON: {error}.") from None
    return document


def _parse_input(entry: object, binary: memoryview) -> tuple[WireTensor, memoryview]:
    """Gives the input, and the binary data that is left after it."""
    name, parameters = _name_and_parameters(entry, "an input")
    where = f"input '{name}'"
    datatype, shape = _field(entry, "datatype", str, where), _field(entry, "shape", list, where)
    if "binary_data_size" not in parameters:
        return WireTensor(name, datatype, shape, _field(entry, "data", list, where)), binary
    size = _field(parameters, "binary_data_size", int, where)
    if _field(entry, "data", list, where, []):
        raise RequestError(f"Input '{name}' has both 'data' and 'binary_data_size'.")
    if not 0 <= size <= len(binary):
        raise RequestError(f"Input '{name}' has binary_data_size {size}, but {len(binary)} bytes are left for it.")
    return WireTensor(name, datatype, shape, binary[:size]), binary[size:]


def _name_and_parameters(entry: object, where: str) -> tuple[str, Document]:
    name, parameters = _field(entry, "name", str, where), _field(entry, "parameters", dict, where, {})
    refuse_unsupported(name, parameters)
    return name, parameters


def _field(holder: Any, key: str, kind: type[T], where: str, default: T | None = None) -> T:
    """A field is required unless it has a default."""
    if type(holder) is not dict:
        raise RequestError(f"Expected a JSON object for {where}.")
    value = holder.get(key)
    if value is None:
        value = default
    if type(value) is not kind:
        raise RequestError(f"The field '{key}' of {where} must be {_JSON_TYPES[kind]}.")
    return value
