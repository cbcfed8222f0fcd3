"""Clients that stall hold a place, and only until the deadline. Large requests are decoded off the event loop."""

import contextlib
import json
import socket
import threading

import grpc
import numpy as np
import pytest
from tritonclient.grpc import service_pb2
from tritonclient.utils import InferenceServerException

import stoker
from tests.serve.harness import HOST, serving, wait_until
from tests.support.onnx_models import parse

INFER = "/v2/models/wide/infer"
METHOD = "/inference.GRPCInferenceService/Model"
ONE = {"x": np.ones((1, 1), np.float32)}
# More than the buffers of a socket, or the window of an HTTP/2 stream.
REPLY_BYTES = 32 << 20


@pytest.fixture(scope="module")
def wide():
    """Each value comes back a thousand times."""
    model = parse("(float[N,1] x) => (y) { y = Tile(x, times) }", times=np.array([1, 1024]))
    return {"wide": stoker.build(model, device="cpu", optimization_level=0)}


def message(rows):
    tensor, raw = {"name": "x", "datatype": "FP32", "shape": [rows, 1]}, [bytes(4 * rows)]
    return service_pb2.ModelInferRequest(model_name="wide", inputs=[tensor], raw_input_contents=raw).SerializeToString()


def bytes_until_closed(connection):
    count = 0
    with contextlib.suppress(ConnectionResetError):
        while data := connection.recv(1 << 20):
            count += len(data)
    return count


@contextlib.contextmanager
def sending(server, *starts):
    with contextlib.ExitStack() as stack:
        address = HOST, server.ports["http"]
        connections = [stack.enter_context(socket.create_connection(address, timeout=30)) for _ in starts]
        for connection, start in zip(connections, starts, strict=True):
            connection.sendall(start.encode())
        yield connections


@contextlib.contextmanager
def calling(server, method, *payloads):
    """A call that sends these, and then neither ends nor reads."""
    released = threading.Event()

    def requests():
        yield from payloads
        released.wait(60)

    with grpc.insecure_channel(f"{HOST}:{server.ports['grpc']}", [("grpc.max_receive_message_length", -1)]) as channel:
        try:
            yield channel.stream_stream(METHOD + method)(requests(), timeout=30)
        finally:
            released.set()


def test_an_unread_http_reply_keeps_its_place_and_stalled_connections_are_cut_off(wide):
    rows = REPLY_BYTES // 4096
    tensor = {"name": "x", "datatype": "FP32", "shape": [rows, 1], "data": [0] * rows}
    text = json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": True}})
    request = f"POST {INFER} HTTP/1.1\r\nContent-Length: {len(text)}\r\n\r\n{text}"
    refused = "POST /v2/models/other/infer HTTP/1.1\r\nContent-Length: 9\r\n\r\n{"
    with serving(wide, max_queue=1, timeout=4) as server, sending(server, request) as (unread,):
        assert unread.recv(12) == b"HTTP/1.1 200"
        assert server.request(INFER, {})[0] == 429
        with sending(server, "", "GET /v2 HT", "GET /v2 HTTP/1.1\r\n\r\nGET /v2 HTTP/1.1\r\nName: ", refused) as others:
            assert [bytes_until_closed(other) > 0 for other in others] == [False, False, True, True]
        assert bytes_until_closed(unread) < REPLY_BYTES
        assert server.metric("stoker_request_errors_total", cause="deadline") == 1
        assert server.infer("http", "wide", ONE)["y"].shape == (1, 1024)


def test_only_so_many_connections_may_hold_unfinished_requests(server, monkeypatch):
    monkeypatch.setattr("stoker.serve.http_connections._MOST_UNFINISHED", 1)
    with sending(server, "GET /v2 HTTP/1.1\r\n") as (oldest,):
        server.request("/v2")
        with sending(server, "GET /v2 HTTP/1.1\r\n") as (newest,):
            assert bytes_until_closed(oldest) == 0
            newest.sendall(b"\r\n")
            assert newest.recv(12) == b"HTTP/1.1 200"
    with sending(server, "GET /v2 HTTP/1.1\r\n\r\n" * 100, "GET /v2 HTTP/1.1\r\n" + "a: b\r\n" * 300) as connections:
        assert [connection.recv(12) for connection in connections] == [b"HTTP/1.1 400"] * 2


def test_an_unread_grpc_reply_keeps_its_place_and_stalled_calls_are_cut_off(wide):
    with serving(wide, max_queue=1, timeout=4) as server:
        with calling(server, "StreamInfer", message(REPLY_BYTES // 4096)) as unread:
            wait_until(lambda: server.metric("stoker_batch_size_count") == 1)
            with pytest.raises(InferenceServerException, match="queue of model 'wide' is full"):
                server.infer("grpc", "wide", ONE)
            with calling(server, "Infer") as silent, calling(server, "Metadata") as other:
                assert silent.code() == other.code() == grpc.StatusCode.CANCELLED
            with pytest.raises(grpc.RpcError, match="CANCELLED"):
                next(unread)
        assert server.infer("grpc", "wide", ONE)["y"].shape == (1, 1024)


def test_an_idle_stream_stays_until_its_place_is_needed(wide):
    with serving(wide, max_queue=1, timeout=2) as server, contextlib.ExitStack() as stack:

        def is_let_in():
            streams.append(stack.enter_context(calling(server, "StreamInfer", message(1))))
            with contextlib.suppress(grpc.RpcError):
                return next(streams[-1])

        streams = []
        assert is_let_in() and is_let_in() and not is_let_in()
        with calling(server, "Infer") as overdue:
            overdue.code()
        assert not streams[0].done()
        assert is_let_in()
        assert streams[0].code() == grpc.StatusCode.CANCELLED


def test_large_requests_are_decoded_in_another_process(engine, monkeypatch):
    monkeypatch.setattr("stoker.serve.tensors._from_values", None)
    values = np.arange(100_000, dtype=np.float32)
    values[[0, 8191, 8192, -1]] = np.nan, np.inf, -np.inf, np.nan
    tensors = [{"name": name, "datatype": "FP32", "shape": [50_000, 2]} for name in "ab"]
    with serving({"add": engine("add")}) as server:
        inputs = [tensor | {"data": values.tolist()} for tensor in tensors]
        status, reply = server.request("/v2/models/add/infer", {"inputs": inputs})
        assert status == 200
        np.testing.assert_array_equal(json.loads(reply)["outputs"][0]["data"], 2 * values)
        assert b"missing the inputs ['b']" in server.request("/v2/models/add/infer", {"inputs": inputs[:1]})[1]

        inputs = [tensor | {"contents": {"fp32_contents": values.tolist()}} for tensor in tensors]
        with grpc.insecure_channel(f"{HOST}:{server.ports['grpc']}") as channel:
            request = service_pb2.ModelInferRequest(model_name="add", inputs=inputs)
            reply = service_pb2.ModelInferResponse.FromString(
                channel.unary_unary(METHOD + "Infer")(request.SerializeToString())
            )
        np.testing.assert_array_equal(np.frombuffer(reply.raw_output_contents[0], np.float32), 2 * values)
