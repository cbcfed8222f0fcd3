"""From a path, an address, bytes or a proto to an editable source graph. Weights stay where they are until used."""

from __future__ import annotations

import contextlib
import os
import posixpath
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import TypeAlias

import numpy as np
import onnx
import onnx_ir
from google.protobuf.message import DecodeError

from stoker.errors import ModelError
from stoker.files.mistaken import what_folder_is, what_it_is
from stoker.onnx import pytorch
from stoker.onnx.external import find_external_data
from stoker.onnx.upgrading import upgraded
from stoker.spelling import HUB_SCHEME

ModelSource: TypeAlias = (
    str | os.PathLike[str] | bytes | bytearray | memoryview | onnx.ModelProto | onnx_ir.Model | pytorch.Export
)

REPEATED_OPSETS = "stoker.repeated_opsets"
"""The key, in a model's `meta`, of the domains that its file imported more than once."""
LOCATIONS = "stoker.locations"
"""Likewise, of its external files as it names them."""
_FILES = "stoker.files"


def read_model(source: ModelSource, *, beside: str | os.PathLike[str] | None = None) -> onnx_ir.Model:
    """The source graph of a model. An `onnx_ir.Model` is passed through as it is.

    `beside` is the file that bytes were read from, by which their external weights are found.
    """
    if isinstance(source, onnx_ir.Model):
        return source
    if isinstance(source, pytorch.Export):
        return source.model
    if _is_program_file(source):
        model = pytorch.load_program(str(source)).model
        model.meta[_FILES] = [Path(str(source)).resolve()]
        return model
    if isinstance(source, onnx.ModelProto):
        return _deserialize(source, "the model", None)
    if isinstance(source, bytes | bytearray | memoryview):
        return _deserialize(_parse(bytes(source), "the data"), "the data", Path(beside) if beside else None)
    if not isinstance(source, str | os.PathLike):
        raise ModelError(
            f"a model is a path, an {HUB_SCHEME} address, bytes or an onnx.ModelProto, not {type(source).__name__}."
        )
    path, proto = _load(os.fspath(source))
    return _deserialize(proto, f"'{os.fspath(source)}'", path)


def _is_program_file(source: object) -> bool:
    return isinstance(source, str | os.PathLike) and Path(source).suffix.lower() == ".pt2" and os.path.isfile(source)


def model_path(source: str | os.PathLike[str]) -> Path:
    """Where a model's file is on this machine, after fetching it and its weights if `source` is an address."""
    name = os.fspath(source)
    return _load(name)[0] if name.startswith(HUB_SCHEME) else Path(name)


def model_files(source: ModelSource) -> Iterator[Path]:
    """The files that a model is read from, by their real paths: its own, and those of its external weights."""
    is_path = isinstance(source, str | os.PathLike)
    if _is_program_file(source):
        yield Path(str(source)).resolve()
    # A pipe can be read only once.
    elif not is_path or os.path.isfile(str(source)) or str(source).startswith(HUB_SCHEME):
        yield from read_model(source).meta.get(_FILES, ())


def _load(name: str) -> tuple[Path, onnx.ModelProto]:
    is_remote = name.startswith(HUB_SCHEME)
    path = download(name) if is_remote else Path(name)
    try:
        if path.is_dir():
            raise ModelError(what_folder_is(f"'{name}'", sorted(os.listdir(path))))
        proto = _parse(path.read_bytes(), f"'{name}'", name)
    except OSError as error:
        raise ModelError(
            f"cannot read the model '{name}': {error.strerror}.\n"
            f"  Give the path of an .onnx file, or an address such as {HUB_SCHEME}OWNER/REPO/model.onnx."
        ) from error
    if is_remote:
        for location in sorted({_location(tensor).value for tensor in _external_tensors(proto)}):
            download(name, beside=posixpath.normpath(location))
    return path, proto


def download(address: str, *, beside: str | None = None) -> Path:
    """The file at an address, or another that is named from that one's folder."""
    import huggingface_hub  # It is slow to import, and most builds never need it.

    form = f"Write it as {HUB_SCHEME}OWNER/REPO/PATH, or {HUB_SCHEME}OWNER/REPO@REVISION/PATH."
    try:
        uri = huggingface_hub.parse_hf_uri(address)
    except ValueError as error:
        raise ModelError(f"'{address}' is not a model's address: {error}\n  {form}") from None
    if uri.is_bucket or not uri.path_in_repo:
        raise ModelError(f"'{address}' names no file in a repository.\n  {form}")
    path = uri.path_in_repo if beside is None else posixpath.join(posixpath.dirname(uri.path_in_repo), beside)
    try:
        return Path(huggingface_hub.hf_hub_download(uri.id, path, repo_type=uri.type, revision=uri.revision))
    except Exception as error:  # The hub's client passes on those of whichever HTTP library it is built on.
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise ModelError(
            f"cannot fetch '{path}' for '{address}': {reason}\n"
            "  Check the address and the network, and log in with `hf auth login` if the repository is private."
        ) from error


def _parse(data: bytes, what: str, name: str = "") -> onnx.ModelProto:
    with contextlib.suppress(DecodeError):
        proto = onnx.ModelProto.FromString(data)
        if proto.graph.output or (proto.ir_version and proto.HasField("graph")):
            return proto
    raise ModelError(what_it_is(what, data, name))


def _deserialize(proto: onnx.ModelProto, what: str, path: Path | None) -> onnx_ir.Model:
    if not proto.HasField("graph"):
        raise ModelError(f"{what} is not an ONNX model: it holds no graph.\n  Download or export it again.")
    proto = upgraded(proto)
    locations = sorted({_location(tensor).value for tensor in _external_tensors(proto)})
    folder = _place_external_data(proto, path)
    try:
        model = onnx_ir.from_proto(proto)
        # An input that is also an output has just been given the output's declared type, which may be false.
        for declared, value in zip(proto.graph.input, model.graph.inputs, strict=True):
            if value.is_graph_output():
                onnx_ir.serde.deserialize_value_info_proto(declared, value)
        for sparse in proto.graph.sparse_initializer:
            _add_sparse_initializer(model.graph, sparse)
        for graph in graphs_of(model):
            graph.sort()
    except (onnx_ir.serde.SerdeError, ValueError, IndexError) as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise ModelError(f"{what} is not a valid ONNX model: {str(cause)[:300]}\n  Export it again.") from error
    if folder is not None:
        find_external_data(model, folder)
    # Of two imports of one opset the last counts, as in onnxruntime.
    imports = [(domain_named(entry.domain), entry.version) for entry in proto.opset_import]
    model.opset_imports.pop("ai.onnx", None)
    model.opset_imports.update(imports)
    weights = {_location(tensor).value for tensor in _external_tensors(proto)}
    model.meta[LOCATIONS] = locations
    model.meta[_FILES] = [] if path is None else [path.resolve(), *(Path(folder or "", name) for name in weights)]
    model.meta[REPEATED_OPSETS] = [domain for domain, count in Counter(d for d, _ in imports).items() if count > 1]
    return model


def graphs_of(model: onnx_ir.Model) -> list[onnx_ir.Graph | onnx_ir.Function]:
    return [model.graph, *model.functions.values()]


def domain_named(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _add_sparse_initializer(graph: onnx_ir.Graph, sparse: onnx.SparseTensorProto) -> None:
    values, indices = (onnx.numpy_helper.to_array(part) for part in (sparse.values, sparse.indices))
    dense = np.zeros(tuple(sparse.dims), values.dtype)
    dense.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)] = values
    name = sparse.values.name
    nodes = onnx_ir.traversal.RecursiveGraphIterator(graph)
    for value in {value for node in nodes for value in node.inputs if value is not None and value.name == name}:
        value.const_value = onnx_ir.tensor(dense, name=name)
        graph.register_initializer(value)


def _external_tensors(proto: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    def in_graph(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
        yield from graph.initializer
        yield from in_nodes(graph.node)

    def in_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.TensorProto]:
        for attribute in (attribute for node in nodes for attribute in node.attribute):
            if attribute.type == onnx.AttributeProto.TENSOR:
                yield attribute.t
            elif attribute.type == onnx.AttributeProto.GRAPH:
                yield from in_graph(attribute.g)

    tensors = (*in_graph(proto.graph), *(tensor for function in proto.functions for tensor in in_nodes(function.node)))
    return (tensor for tensor in tensors if tensor.data_location == onnx.TensorProto.EXTERNAL)


def _location(tensor: onnx.TensorProto) -> onnx.StringStringEntryProto:
    entries = [entry for entry in tensor.external_data if entry.key == "location"]
    if len(entries) != 1 or not entries[0].value or "\0" in entries[0].value:
        raise ModelError(f"the weights '{tensor.name}' are external but name no one file.\n  Export the model again.")
    location = PurePosixPath(posixpath.normpath(entries[0].value))
    if location.is_absolute() or ".." in location.parts:
        raise _outside_error(tensor, entries[0].value)
    return entries[0]


def _outside_error(tensor: onnx.TensorProto, location: str) -> ModelError:
    return ModelError(
        f"the external data of '{tensor.name}' is at '{location}', which leads outside the model's folder.\n"
        "  Save the model with its weights in its own folder."
    )


def _place_external_data(proto: onnx.ModelProto, path: Path | None) -> Path | None:
    """Check each external file, and name it by its real path from the folder that is returned."""
    tensors = list(_external_tensors(proto))
    if not tensors:
        return None
    if path is None:
        raise ModelError(
            f"the weights '{tensors[0].name}' are in the external file '{_location(tensors[0]).value}', and a model in "
            "memory has no folder to find it in.\n  Pass the model's path instead."
        )
    # In a Hugging Face cache the model and its weights are all links into one store of blobs.
    real = path.resolve()
    folders = (path.parent.resolve(), next((up for up in real.parents[:2] if up.name == "blobs"), real.parent))
    base = Path(os.path.commonpath(folders))
    for tensor in tensors:
        location = _location(tensor)
        file = Path(os.path.realpath(path.parent / location.value))
        if not any(file.is_relative_to(folder) for folder in folders):
            raise _outside_error(tensor, location.value)
        if not file.is_file():
            raise ModelError(
                f"the weights '{tensor.name}' are in the external file '{location.value}', which is missing.\n"
                f"  Copy it into '{path.parent}', beside the model."
            )
        location.value = str(file.relative_to(base))
    return base
