"""A server on loopback, the clients that talk to it, and an engine that can be held up."""

import asyncio
import http.client
import json
import threading
import time
from concurrent.futures import Future
from contextlib import closing, contextmanager

import tritonclient.grpc
import tritonclient.http
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import np_to_triton_dtype

from stoker.serve import Limits
from stoker.serve.auth import Guard
from stoker.serve.models import Repository
from stoker.serve.server import Endpoints, listen

HOST = "127.0.0.1"
PROTOCOLS = {"http": tritonclient.http, "grpc": tritonclient.grpc}


class Watched:
    """An engine whose runs are recorded, and wait while `gate` is closed."""

    def __init__(self, engine):
        self._engine = engine
        self.shapes = []
        self.gate = threading.Event()

    def __getattr__(self, name):
        return getattr(self._engine, name)

    def run(self, inputs, **options):
        self.shapes.append(next(iter(inputs.values())).shape)
        assert self.gate.wait(60)
        return self._engine.run(inputs, **options)


class Server:
    def __init__(self, http_port, grpc_port=None):
        self.ports = {"http": http_port, "grpc": grpc_port}

    def client(self, protocol, **options):
        return PROTOCOLS[protocol].InferenceServerClient(f"{HOST}:{self.ports[protocol]}", **options)

    def infer(self, protocol, name, inputs, **options):
        with self.client(protocol) as client:
            return infer(client, name, inputs, **options)

    def request(self, path, body=None, headers=None):
        """Gives the status and the body. A dict is sent as JSON."""
        with closing(http.client.HTTPConnection(HOST, self.ports["http"], timeout=60)) as connection:
            payload = json.dumps(body) if isinstance(body, dict) else body
            connection.request("GET" if body is None else "POST", path, payload, headers or {})
            reply = connection.getresponse()
            return reply.status, reply.read()

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.request("/metrics")[1].decode())
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        assert samples, name
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


@contextmanager
def serving(engines, *, token=None, tls=None, configs=None, **limits):
    started = Future()

    async def main():
        stop = asyncio.Event()
        repository = Repository({name: {1: engine} for name, engine in engines.items()}, Limits(**limits), configs)
        async with listen(repository, Endpoints(HOST, 0, 0, tls), Guard(token)) as bound:
            started.set_result((bound, asyncio.get_running_loop(), stop))
            await stop.wait()

    thread = threading.Thread(target=asyncio.run, args=[main()], daemon=True)
    thread.start()
    bound, loop, stop = started.result(60)
    try:
        yield Server(bound.http_port, bound.grpc_port)
    finally:
        loop.call_soon_threadsafe(stop.set)
        thread.join()


def triton_inputs(protocol, inputs, **encoding):
    make = PROTOCOLS[protocol].InferInput
    return [
        make(name, list(array.shape), np_to_triton_dtype(array.dtype)).set_data_from_numpy(array, **encoding)
        for name, array in inputs.items()
    ]


def arrays(result):
    reply = result.get_response()
    names = [each["name"] for each in reply["outputs"]] if isinstance(reply, dict) else [o.name for o in reply.outputs]
    return {name: result.as_numpy(name) for name in names}


def infer(client, name, inputs, **options):
    protocol = "http" if isinstance(client, tritonclient.http.InferenceServerClient) else "grpc"
    return arrays(client.infer(name, triton_inputs(protocol, inputs), **options))


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
