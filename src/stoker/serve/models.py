"""The models that a server offers: all of the protocol that does not depend on the transport."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any

import anyio

from stoker.runtime import Engine, __version__
from stoker.serve.batching import Batcher
from stoker.serve.config import PLATFORM, Config
from stoker.serve.decoding import Decoders
from stoker.serve.errors import Cause, RequestError, as_request_error
from stoker.serve.interface import Inference, Interface
from stoker.serve.limits import Limits
from stoker.serve.metrics import Metrics
from stoker.serve.sequences import Sequences
from stoker.serve.tensors import Signature, Tensors

Document = dict[str, Any]
# Engines by model name, then by version.
Engines = Mapping[str, Mapping[int, Engine]]

SERVER_METADATA: Document = {
    "name": "stoker",
    "version": __version__,
    "extensions": ["binary_tensor_data", "model_configuration", "sequence", "sequence(string_id)"],
}
NO_MODEL_CONTROL = "Requests cannot load or unload models. Restart the server with the models that it should serve."


class Model:
    """One version of a model, with its queue. Use it from one event loop."""

    def __init__(
        self, name: str, version: str, engine: Engine, interface: Interface, limits: Limits, metrics: Metrics
    ) -> None:
        self.name = name
        self.version = version
        self.interface = interface
        self._limits = limits
        self._pending = 0
        self._metrics = metrics.for_model(name, version)
        self._metrics.pending.set_function(lambda: self._pending)
        merged = min(limits.max_batch_size, interface.max_batch_size or 1)
        self.batcher = Batcher(engine, replace(limits, max_batch_size=merged), self._metrics)
        self.sequences = Sequences(engine, limits, self._metrics) if engine.state else None

    @asynccontextmanager
    async def admit(self) -> AsyncIterator[None]:
        """Holds a place in the queue for one request, under its deadline. Whatever fails raises `RequestError`."""
        arrived = time.monotonic()
        self._metrics.requests.inc()
        self._pending += 1
        try:
            if self._pending > self._limits.max_queue:
                message = f"The queue of model '{self.name}' is full ({self._limits.max_queue}). Try again later."
                raise RequestError(message, Cause.OVERLOADED)
            with anyio.fail_after(self._limits.timeout):
                yield
        except asyncio.CancelledError:
            self._metrics.errors[Cause.CANCELLED].inc()
            raise
        except RequestError as error:
            self._metrics.errors[error.cause].inc()
            raise
        except Exception as error:
            refusal = as_request_error(error)
            self._metrics.errors[refusal.cause].inc()
            raise refusal.copy() from None
        else:
            self._metrics.latency_seconds.observe(time.monotonic() - arrived)
        finally:
            self._pending -= 1

    async def infer(self, request: Inference) -> Tensors:
        """Gives the outputs that an admitted request asks for, in its order."""
        if 0 < request.timeout_microseconds < self._limits.timeout * 1e6:
            with anyio.fail_after(request.timeout_microseconds / 1e6):
                outputs = await self._run(request)
        else:
            outputs = await self._run(request)
        return {name: outputs[name] for name in request.outputs}

    def _run(self, request: Inference) -> Awaitable[Tensors]:
        if self.sequences is None:
            return self.batcher.run(request.inputs)
        return self.sequences.run(request.inputs, request.step)

    def close(self) -> None:
        self.batcher.close()
        if self.sequences is not None:
            self.sequences.close()

    def metadata(self, versions: Iterable[str]) -> Document:
        def describe(tensors: Iterable[Signature]) -> list[Document]:
            return [{"name": each.name, "datatype": each.datatype, "shape": each.shape} for each in tensors]

        inputs, outputs = describe(self.interface.inputs.values()), describe(self.interface.outputs.values())
        return {"name": self.name, "versions": [*versions], "platform": PLATFORM, "inputs": inputs, "outputs": outputs}

    def config(self) -> Document:
        """Triton's model configuration. Clients that read it expect no batch axis in `dims` if there is one."""
        first_axis = 1 if self.interface.max_batch_size else 0

        def describe(tensors: Iterable[Signature]) -> list[Document]:
            return [
                {"name": each.name, "data_type": f"TYPE_{each.datatype}", "dims": each.shape[first_axis:]}
                for each in tensors
            ]

        idle = {"max_sequence_idle_microseconds": min(round(self._limits.sequence_timeout * 1e6), 2**63)}
        return {
            **({} if self.sequences is None else {"sequence_batching": idle}),
            "name": self.name,
            "platform": PLATFORM,
            "max_batch_size": self.interface.max_batch_size,
            "input": describe(self.interface.inputs.values()),
            "output": describe(self.interface.outputs.values()),
        }


class Repository:
    """A fixed set of models. A name in a request is only ever a key into it."""

    def __init__(self, engines: Engines, limits: Limits, configs: Mapping[str, Config | None] | None = None) -> None:
        self.limits = limits
        self.metrics = Metrics()
        self.decoders = Decoders()

        def model(name: str, number: int) -> Model:
            engine = engines[name][number]
            config = (configs or {}).get(name)
            own = config.restrict(limits) if config else limits
            return Model(name, str(number), engine, Interface.of(engine, limits, config), own, self.metrics)

        self._models = {
            name: {str(number): model(name, number) for number in sorted(engines[name])} for name in engines
        }

    def __iter__(self) -> Iterator[Model]:
        return (model for versions in self._models.values() for model in versions.values())

    def find(self, name: str, version: str) -> Model:
        """An empty `version` means the highest."""
        versions = self._models.get(name)
        if versions is None:
            raise RequestError(f"There is no model '{name}'. The models are {list(self._models)}.", Cause.NOT_FOUND)
        if not version:
            return next(reversed(versions.values()))
        if version not in versions:
            raise RequestError(f"Model '{name}' has no version '{version}', only {list(versions)}.", Cause.NOT_FOUND)
        return versions[version]

    def metadata(self, name: str, version: str) -> Document:
        return self.find(name, version).metadata(self._models[name])

    def index(self) -> list[Document]:
        return [{"name": model.name, "version": model.version, "state": "READY"} for model in self]

    def close(self) -> None:
        for model in self:
            model.close()
        self.decoders.close()
