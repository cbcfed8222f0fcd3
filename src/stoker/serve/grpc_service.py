"""The protocol's gRPC methods.

They run on threads, since only there can gRPC cancel a call whose client reads nothing. All are served as streams,
which on the wire is the same: a unary method would begin only after its whole request, and end before its reply was
taken. They take and give bytes, since gRPC would report a message that it cannot parse as a fault of the server.
"""

import asyncio
import contextlib
import queue
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from stoker.serve.auth import Guard
from stoker.serve.decoding import is_quick
from stoker.serve.errors import Cause, RequestError
from stoker.serve.grpc_calls import Calls
from stoker.serve.grpc_messages import MESSAGES, SERVICE
from stoker.serve.interface import Inference, Interface, SequenceStep
from stoker.serve.models import NO_MODEL_CONTROL, SERVER_METADATA, Document, Model, Repository
from stoker.serve.tensors import DATATYPE_OF, Tensors, WireTensor, refuse_unsupported

Method = Callable[[Iterator[bytes], grpc.ServicerContext], Iterator[bytes]]

# FP16 and BF16 have no field of their own: they travel only as raw contents.
_CONTENTS_FIELD = {
    "BOOL": "bool_contents",
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents"),
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint_contents"),
    "INT64": "int64_contents",
    "UINT64": "uint64_contents",
    "FP32": "fp32_contents",
    "FP64": "fp64_contents",
}


class Service:
    """Make it on the event loop that the repository's models are used from."""

    def __init__(self, repository: Repository, guard: Guard) -> None:
        self._repository = repository
        self._guard = guard
        self._loop = asyncio.get_running_loop()
        # A call's model is not known until its request is in, so those that arrive need places beside the queues'.
        most = 2 * repository.limits.max_queue * len([*repository])
        self._inferences, self._streams, self._queries = (Calls(most, repository.limits.timeout) for _ in range(3))
        self.most_calls = 3 * most

    def cut_off_overdue(self, seconds: float) -> None:
        for calls in (self._inferences, self._streams, self._queries):
            calls.cut_off_overdue(seconds)

    def handler(self) -> grpc.GenericRpcHandler:
        repository = self._repository

        def model_ready(request: Any) -> Document:
            try:
                repository.find(request.name, request.version)
            except RequestError:
                return {"ready": False}
            return {"ready": True}

        def model_control(_: Any) -> Document:
            raise RequestError(NO_MODEL_CONTROL)

        queries: dict[str, Callable[[Any], Document]] = {
            "ServerMetadata": lambda _: SERVER_METADATA,
            "ModelReady": model_ready,
            "ModelMetadata": lambda request: repository.metadata(request.name, request.version),
            "ModelConfig": lambda request: {"config": repository.find(request.name, request.version).config()},
            "RepositoryIndex": lambda _: {"models": repository.index()},
            **dict.fromkeys(("RepositoryModelLoad", "RepositoryModelUnload"), model_control),
        }
        methods: dict[str, Method] = {
            "ServerLive": partial(self._probe, MESSAGES["ServerLiveResponse"](live=True)),
            "ServerReady": partial(self._probe, MESSAGES["ServerReadyResponse"](ready=True)),
            **{name: self._guarded(self._queries, partial(_query, name, answer)) for name, answer in queries.items()},
            "ModelInfer": self._guarded(self._inferences, self._infer),
            "ModelStreamInfer": self._guarded(self._streams, self._infer_in_stream),
        }
        handlers: dict[str, Any] = {
            name: grpc.stream_stream_rpc_method_handler(method) for name, method in methods.items()
        }
        return grpc.method_handlers_generic_handler(SERVICE, handlers)

    def _probe(self, reply: Any, payloads: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        """It needs no token, and is answered even where there is no place to read its request, which is empty."""
        try:
            with self._queries.place(context):
                next(payloads, None)
                yield _serialize(reply)
        except RequestError:
            yield _serialize(reply)

    def _guarded(self, calls: Calls, method: Method) -> Method:
        def handle(payloads: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
            try:
                if not self._guard.is_open:
                    self._guard.check(str(dict(context.invocation_metadata()).get("authorization", "")))
                with calls.place(context):
                    yield from method(payloads, context)
            except RequestError as error:
                # Unlike `abort`, this leaves behind no exception that keeps the payload alive until a collection.
                context.set_code(grpc.StatusCode[error.cause.grpc_status])
                context.set_details(str(error))
            except grpc.RpcError as error:
                # The call was cancelled. gRPC keeps the error, and through its frames would keep the last reply.
                error.__traceback__ = None

        return handle

    def _infer(self, payloads: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        exchanges = _Exchanges(self._repository, self._loop, context, is_stream=False)
        with exchanges.reply_to(next(payloads, b"")) as reply:
            yield reply

    def _infer_in_stream(self, payloads: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        """A failure is reported in the reply, and the stream goes on."""
        exchanges = _Exchanges(self._repository, self._loop, context, is_stream=True)
        self._streams.restart_clock(context, is_idle=True)
        for payload in payloads:
            self._streams.restart_clock(context, is_idle=False)
            yield from _stream_reply(exchanges, payload)
            del payload
            self._streams.restart_clock(context, is_idle=True)


class _Exchanges:
    """Takes one call's requests to the event loop, one at a time, and withdraws them if the call ends."""

    def __init__(
        self, repository: Repository, loop: asyncio.AbstractEventLoop, context: grpc.ServicerContext, is_stream: bool
    ) -> None:
        self._repository = repository
        self._loop = loop
        self._context = context
        self._is_stream = is_stream
        self._running: Future[None] | None = None
        self.request_id = ""
        context.add_callback(self._withdraw)

    def _withdraw(self) -> None:
        if (running := self._running) is not None:
            running.cancel()

    @contextlib.contextmanager
    def reply_to(self, payload: bytes) -> Iterator[bytes]:
        """The request keeps its place in the model's queue until the block ends."""
        self.request_id = ""
        request = _parse("ModelInferRequest", payload)
        self.request_id, model = request.id, self._repository.find(request.model_name, request.model_version)
        outcomes: queue.SimpleQueue[bytes | RequestError] = queue.SimpleQueue()
        taken = asyncio.Event()
        exchange = self._exchange(model, request, payload, outcomes.put, taken)
        del request, payload
        self._running = asyncio.run_coroutine_threadsafe(exchange, self._loop)
        self._running.add_done_callback(lambda _: outcomes.put(RequestError("The call has ended.", Cause.CANCELLED)))
        if not self._context.is_active():
            self._withdraw()
        if isinstance(outcome := outcomes.get(), RequestError):
            raise outcome.copy()
        try:
            yield outcome
        finally:
            self._running = None
            self._loop.call_soon_threadsafe(taken.set)

    async def _exchange(
        self, model: Model, request: Any, payload: bytes, give: Callable[[Any], None], taken: asyncio.Event
    ) -> None:
        try:
            async with model.admit():
                outputs = await model.infer(await self._decode(model.interface, request, payload))
                give(_reply(model, request.id, outputs, self._is_stream))
                del request, payload, outputs
                await taken.wait()
        except RequestError as error:
            give(error.copy())

    async def _decode(self, interface: Interface, request: Any, payload: bytes) -> Inference:
        raw = request.raw_input_contents[: len(interface.inputs)]
        slow_bytes = len(payload) - sum(map(len, raw))
        if is_quick(slow_bytes) and len(raw) == len(request.raw_input_contents):
            return _read_inference(interface, request, raw)
        return await self._repository.decoders.run(slow_bytes, _read_payload, interface, payload)


def _reply(model: Model, request_id: str, outputs: Tensors, is_stream: bool) -> bytes:
    message = MESSAGES["ModelStreamInferResponse" if is_stream else "ModelInferResponse"]()
    reply = message.infer_response if is_stream else message
    reply.model_name, reply.model_version, reply.id = model.name, model.version, request_id
    for name, array in outputs.items():
        reply.outputs.add(name=name, datatype=DATATYPE_OF[array.dtype], shape=array.shape)
        reply.raw_output_contents.append(array.tobytes())
    return _serialize(message)


def _stream_reply(exchanges: _Exchanges, payload: bytes) -> Iterator[bytes]:
    try:
        with exchanges.reply_to(payload) as reply:
            yield reply
        return
    except RequestError as error:
        failure = {"error_message": str(error), "infer_response": {"id": exchanges.request_id}}
    yield _serialize(MESSAGES["ModelStreamInferResponse"](**failure))


def _query(name: str, answer: Callable[[Any], Document], payloads: Iterator[bytes], _: object) -> Iterator[bytes]:
    payload = next(payloads, b"")
    document = answer(_parse(f"{name}Request", payload) if f"{name}Request" in MESSAGES else None)
    yield _serialize(MESSAGES[f"{name}Response"](**document))


def _read_payload(interface: Interface, payload: bytes) -> Inference:
    request = _parse("ModelInferRequest", payload)
    return _read_inference(interface, request, request.raw_input_contents)


def _read_inference(interface: Interface, request: Any, raw: Sequence[bytes]) -> Inference:
    for tensor in (*request.inputs, *request.outputs):
        if tensor.parameters:
            refuse_unsupported(tensor.name, [parameter.key for parameter in tensor.parameters])
    if raw and len(raw) != len(request.inputs):
        raise RequestError(f"The request has {len(request.inputs)} inputs but {len(raw)} raw_input_contents.")
    inputs = (_read_input(tensor, raw[index] if raw else None) for index, tensor in enumerate(request.inputs))
    given = defaultdict(MESSAGES["InferParameter"], ((each.key, each.value) for each in request.parameters))
    timeout, key = given["timeout"], given["sequence_id"]
    step = SequenceStep(
        key.string_param or key.uint64_param or key.int64_param % 2**64,
        given["sequence_start"].bool_param,
        given["sequence_end"].bool_param,
    )
    outputs = (output.name for output in request.outputs)
    return interface.decode(inputs, outputs, timeout.int64_param or timeout.uint64_param, step)


def _read_input(tensor: Any, raw: bytes | None) -> WireTensor:
    content: memoryview | list[Any]
    if raw is None:
        field = _CONTENTS_FIELD.get(tensor.datatype)
        content = list(getattr(tensor.contents, field)) if field else []
    elif tensor.contents.ListFields():
        raise RequestError(f"Input '{tensor.name}' has both contents and raw_input_contents.")
    else:
        content = memoryview(raw)
    return WireTensor(tensor.name, tensor.datatype, tensor.shape[:], content)


def _parse(message: str, payload: bytes) -> Any:
    try:
        return MESSAGES[message].FromString(payload)
    except DecodeError:
        raise RequestError(f"The request is not a valid {message} message.") from None


def _serialize(message: Any) -> bytes:
    payload: bytes = message.SerializeToString()
    return payload
