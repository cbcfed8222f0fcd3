"""The process in which a C++ program's builders live. cpp/src/building.cpp starts it, and is the other end."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import inspect
import itertools
import os
import signal
import socket
import threading
from collections.abc import Hashable
from typing import Any

import numpy as np

import stoker.tensorrt as trt
from stoker import __version__
from stoker.errors import ModelError, OptionError
from stoker.runtime import StokerError, cuda
from stoker.runtime.tensorrt.dims import InvalidDims
from stoker.runtime.tensorrt.enumeration import Enumeration
from stoker.tensorrt.layer import LAYER_CLASSES

from .adapters import ADAPTERS, Builder, kind_of
from .callbacks import CALLBACKS, InProgram
from .description import cpp_class_name
from .plugins import Plugin, register_creators, stock_plugin
from .weights import WeightStore
from .wire import Wire, real

# The calls whose results the program deletes.
_OWNING = ("create_builder", "create_network", "create_builder_config", "create_timing_cache", "create_parser")
_OF_A_NETWORK = (trt.INetworkDefinition, trt.ITensor, trt.ILayer, trt.ILoop, trt.IIfConditional, trt.IAttention)


class Server:
    def __init__(self, connection: socket.socket) -> None:
        self._wire = Wire(connection, self._revive)
        self._asking = threading.RLock()
        self._weights = WeightStore(self.ask)
        self._callbacks: dict[tuple[str, int], InProgram] = {}
        self._addresses: dict[int, tuple[Any, int]] = {}  # Of the stock plugins, by their identity here.
        self._numbers = itertools.count(1)
        self._objects: dict[int, Any] = {}
        self._handles: dict[Hashable, int] = {}
        self._scopes: dict[int, Any] = {}  # What each handle goes with.

    def serve(self) -> Any:
        """Answers the program's calls, until it sends the result of one of ours."""
        while "call" in (message := self._wire.receive()):
            try:
                target, member = self._objects.get(message["target"]), message["call"]
                result = self._call(target, member, self._wire.revived(message["arguments"]))
                reply = {"result": result if member == "release" else self._spelled(result, message["target"], member)}
            except (EOFError, ConnectionError):
                raise
            except Exception as error:
                is_plain = isinstance(error, StokerError | TypeError | ValueError)
                reply = {"error": str(error) if is_plain else f"{type(error).__name__}: {error}"}
            self._wire.send(reply)
        if "error" in message:
            raise ModelError(message["error"])
        return self._wire.revived(message["result"])

    def ask(self, call: str, *arguments: Any) -> Any:
        with self._asking:
            self._wire.send({"call": call, "arguments": arguments})
            return self.serve()

    def _call(self, target: Any, member: str, arguments: list[Any]) -> Any:
        if member == "create_builder":
            return self._create_builder(*arguments)
        if member == "release":
            return self._release(target)
        if member in ADAPTERS:
            return ADAPTERS[member](target, *arguments)
        if isinstance(target, trt.OnnxParser) and member.startswith(("parse", "supports")):
            register_creators(self.ask)
        *path, name = member.split(".")
        target = functools.reduce(getattr, path, target)
        if inspect.isroutine(getattr(type(target), name, None)):
            return getattr(target, name)(*arguments)
        if not arguments:
            return getattr(target, name)
        setattr(target, name, *arguments)
        return True

    def _create_builder(self, logger: trt.ILogger, version: str, release: list[int], device: int) -> Builder:
        if version != __version__:
            raise OptionError(
                f"the libraries are from Stoker {version}, and Python has {__version__}. Run `stoker sdk` again, or "
                "have STOKER_PYTHON name the interpreter that wrote them."
            )
        vars(trt)["__version__"] = ".".join(map(str, release))
        if device < 0:
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        elif device:
            gpu = cuda.Gpu(ordinal=device)
            gpu.driver.call("cuCtxSetCurrent", gpu.context)
        return Builder(logger, self._weights.refresh)

    def _revive(self, key: str, value: Any) -> Any:
        match key:
            case "object":
                return self._objects[value]
            case "enum":
                return getattr(trt, value[0])(value[1])
            case "weights":
                return self._weights.received(*value)
            case "plugin":
                return Plugin(self.ask, *value)
            case "stock":
                plugin = stock_plugin(*value[:2])
                self._addresses[id(plugin)] = plugin, value[2]
                return plugin
            case _:
                return self._callbacks.setdefault(tuple(value), CALLBACKS[value[0]](self.ask, value[1]))

    def _spelled(self, value: Any, maker: int, member: str) -> Any:
        match value:
            case None | InvalidDims():
                return None
            case bool() | int() | np.integer() | np.bool_() | Enumeration():
                return int(value)
            case float():
                return real(value)
            case str():
                return {"text": value}
            case bytes():
                return value
            case trt.Dims():
                return {"dims": list(value)}
            case np.ndarray():
                return {"weights": self._weights.spelled(value)}
            case InProgram() | Plugin():
                return {"address": value.address}
            case trt.IPluginV2():
                return {"address": self._addresses[id(value)][1]}
            case _:
                return {"object": self._handle(value, maker, member in _OWNING)}

    def _handle(self, value: Any, maker: int, is_owned: bool) -> tuple[int, str, bool]:
        kind = type(value)
        if isinstance(value, trt.ILayer):
            value = LAYER_CLASSES.get(value._layer.kind, trt.ILayer)(value._network, value._layer)
            kind = LAYER_CLASSES.get(kind_of(value), trt.ILayer)
        if (identity := _identity(value)) not in self._handles:
            handle = self._handles[identity] = next(self._numbers)
            self._objects[handle] = value
            own = value._network if isinstance(value, _OF_A_NETWORK) else value if is_owned else None
            self._scopes[handle] = self._scopes[maker] if own is None else own
        return self._handles[identity], cpp_class_name(kind), is_owned

    def _release(self, target: Any) -> list[int]:
        """The handles that go with it."""
        scope = self._scopes[self._handles[_identity(target)]]
        gone = [handle for handle, each in self._scopes.items() if each is scope]
        for handle in gone:
            del self._handles[_identity(self._objects.pop(handle))], self._scopes[handle]
        return gone


def _identity(value: Any) -> Hashable:
    identity: Hashable = getattr(value, "_construct", value)
    return identity


def main(socket_descriptor: int, lifeline: int) -> None:
    """Nothing is written to the lifeline, so its SIGIO means that the program has gone. That ends even a build."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # What Ctrl-C does is for the program to decide.
    signal.signal(signal.SIGIO, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    for descriptor in (socket_descriptor, lifeline):
        os.set_inheritable(descriptor, False)
    with socket.socket(fileno=socket_descriptor) as connection, contextlib.suppress(EOFError, ConnectionError):
        os.register_at_fork(after_in_child=connection.close)
        Server(connection).serve()
