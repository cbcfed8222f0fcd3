"""`InferenceSession`: an engine, or the real onnxruntime for a model that Stoker refuses."""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from stoker.api import build
from stoker.errors import ModelError, UnsupportedError
from stoker.onnxruntime import descriptions, errors
from stoker.onnxruntime.binding import IOBinding
from stoker.onnxruntime.editing import edited
from stoker.onnxruntime.errors import error_class
from stoker.onnxruntime.options import SEEDS, SessionOptions, own_options, real_options
from stoker.onnxruntime.providers import CPU, STOKER, Providers, build_options, read_providers, usable
from stoker.onnxruntime.real import REAL
from stoker.onnxruntime.values import OrtValue
from stoker.runtime import DeviceError, Engine, StokerError
from stoker.runtime.cuda import Gpu
from stoker.runtime.signature import unknown_name

_log = logging.getLogger("stoker")


class InferenceSession:
    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[Any, Any]] | None = None,
        **_: Any,
    ) -> None:
        if not isinstance(path_or_bytes, str | bytes | os.PathLike):
            raise TypeError(f"Unable to load from type '{type(path_or_bytes)}'")
        self._model_bytes = path_or_bytes if isinstance(path_or_bytes, bytes) else None
        self._model_path = None if isinstance(path_or_bytes, bytes) else os.fspath(path_or_bytes)
        self._options = own_options(sess_options)
        self.set_providers(providers, provider_options)

    def set_providers(
        self, providers: Sequence[Any] | None = None, provider_options: Sequence[Mapping[Any, Any]] | None = None
    ) -> None:
        asked, options = read_providers(providers, provider_options), self._options
        self._providers = usable(asked)
        self._engines: dict[frozenset[str], Engine] = {}
        self._real: Any = None
        try:
            if options._libraries or options.enable_profiling:
                raise UnsupportedError("a library of custom operators and onnxruntime's profiler need onnxruntime.")
            threads = min(options.intra_op_num_threads, os.cpu_count() or 1)
            self._build_options = build_options(asked, self._providers)
            self._build_options["threads"] = threads if threads > 0 else None
            self._engine = self._engine_for(frozenset())
        except StokerError as error:
            if not (REAL and isinstance(error, ModelError)):
                raise self._refusal(error) from None
            self._real = self._real_session(asked)
            _log.warning("%s runs on onnxruntime itself, since Stoker refuses it: %s", self._name, error)
            return
        if options.optimized_model_filepath and REAL:
            self._real_session(asked)
        self._types = {tensor.name: tensor.dtype for tensor in self._engine.inputs}
        self._defaults = frozenset(self._engine.header["declared"]["defaults"])
        self._outputs = [tensor.name for tensor in self._engine.outputs]

    @property
    def _name(self) -> str:
        return f"'{self._model_path}'" if self._model_path else "The model"

    def _engine_for(self, overridden: frozenset[str]) -> Engine:
        if overridden not in self._engines:
            source = edited(self._model_path or self._model_bytes, self._options, overridden)
            self._engines[overridden] = build(source, **self._build_options)
            self._engines[overridden].seed(*(seed % 2**64 for seed in SEEDS))
        return self._engines[overridden]

    def _real_session(self, asked: Providers) -> Any:
        providers: list[Any] = [item for item in asked.items() if item[0] in REAL.get_available_providers()]
        source = self._model_path or self._model_bytes
        return REAL.InferenceSession(source, real_options(self._options), providers or [CPU])

    def _refusal(self, error: StokerError) -> Exception:
        kinds: tuple[Any, ...] = (errors.Fail, errors.InvalidArgument)
        if self._model_path and not os.path.isfile(self._model_path):
            kinds = (errors.NoSuchFile,)
        elif isinstance(error, ModelError):
            is_valid = isinstance(error, UnsupportedError)
            kinds = errors.NotImplemented if is_valid else errors.InvalidProtobuf, errors.InvalidGraph, errors.Fail
        elif isinstance(error, DeviceError):
            kinds = errors.EPFail, errors.Fail
        return error_class(*kinds)(str(error))

    # Descriptions

    def get_inputs(self) -> Any:
        return self._real.get_inputs() if self._real else descriptions.described(self._engine, self._engine.inputs)

    def get_outputs(self) -> Any:
        return self._real.get_outputs() if self._real else descriptions.described(self._engine, self._engine.outputs)

    def get_overridable_initializers(self) -> Any:
        return self._real.get_overridable_initializers() if self._real else descriptions.overridable(self._engine)

    def get_modelmeta(self) -> Any:
        return self._real.get_modelmeta() if self._real else descriptions.metadata(self._engine)

    def get_providers(self) -> list[str]:
        return list(self._real.get_providers()) if self._real else [*self._providers, STOKER]

    def get_provider_options(self) -> Providers:
        return dict(self._real.get_provider_options()) if self._real else {**self._providers, STOKER: {}}

    def get_session_options(self) -> SessionOptions:
        return self._options

    def end_profiling(self) -> str:
        return str(self._real.end_profiling()) if self._real else ""

    def enable_fallback(self) -> None:
        """A run that fails is never repeated on another provider."""

    disable_fallback = enable_fallback

    # Running

    def run(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None) -> Any:
        return self._run(output_names, input_feed, run_options)

    def _run(
        self, names: Sequence[str] | None, feed: Mapping[str, Any], options: Any, given: Mapping[str, Any] | None = None
    ) -> Any:
        if options is not None and options.terminate:
            raise error_class(errors.Fail)("Exiting due to terminate flag being set to true.")
        if self._real:
            return self._real.run(names, {name: _on_host(value) for name, value in feed.items()})
        engine, types = self._engine, self._types
        if missing := [name for name in types if name not in feed]:
            raise ValueError(f"Required inputs ({missing}) are missing from input feed ({list(feed)}).")
        try:
            if len(feed) > len(types):
                engine = self._engine_for(self._defaults.intersection(feed))
                types = {tensor.name: tensor.dtype for tensor in engine.inputs}
            for name in names or ():
                if name not in self._outputs:
                    raise unknown_name(name, "output", engine.outputs)
            inputs = {name: _checked(name, value, types.get(name), engine) for name, value in feed.items()}
            results = engine.run(inputs, given)
        except StokerError as error:
            raise error_class(*errors.OF_A_RUN)(str(error)) from None
        return [results[name] for name in names or self._outputs]

    def run_with_ort_values(
        self, output_names: Sequence[str] | None, input_dict_ort_values: Mapping[str, OrtValue], run_options: Any = None
    ) -> list[OrtValue]:
        return list(map(OrtValue, self.run(output_names, input_dict_ort_values, run_options)))

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        def work() -> None:
            try:
                results, message = self.run(output_names, input_feed, run_options), ""
            except Exception as error:
                results, message = [], str(error)
            callback(results, user_data, message)

        threading.Thread(target=work).start()

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: Any = None) -> None:
        """Memory on the engine's own device is read and written where it is."""
        iobinding.synchronize_inputs()
        iobinding._results, places = [], iobinding._outputs
        gpu = None if self._real else self._engine.gpu
        given: dict[str, Any] = {}
        made: dict[str, OrtValue] = {}

        def allocator(name: str) -> Callable[..., Any]:
            return lambda dtype, shape: made.setdefault(name, OrtValue._at(gpu, dtype, shape))._content

        for name, place in places.items():
            if isinstance(place, OrtValue) and (place._gpu is None or _is_same(place._gpu, gpu)):
                given[name] = place._content
            elif isinstance(place, Gpu) and _is_same(place, gpu):
                given[name] = allocator(name)
        results = self._run(list(places), iobinding._inputs, run_options, given)
        for (name, place), result in zip(places.items(), results, strict=False):
            if not isinstance(place, OrtValue):
                place = made.get(name) or OrtValue(result)._on(place)
            elif result is not place._content:
                place.update_inplace(result)
            iobinding._results.append(place)


def _is_same(gpu: Gpu, other: Gpu | None) -> bool:
    return other is not None and gpu.ordinal == other.ordinal


def _on_host(value: Any) -> Any:
    return value.numpy() if isinstance(value, OrtValue) else value


def _checked(name: str, value: Any, dtype: np.dtype[Any] | None, engine: Engine) -> Any:
    """onnxruntime converts no array's type."""
    if isinstance(value, OrtValue):
        value = value._content if value._gpu and _is_same(value._gpu, engine.gpu) else value.numpy()
    elif REAL and isinstance(value, REAL.OrtValue):
        value = value.numpy()
    if dtype is not None and isinstance(found := getattr(value, "dtype", None), np.dtype) and found != dtype:
        actual, expected = descriptions.type_name(found.name), descriptions.type_name(dtype.name)
        raise StokerError(f"Unexpected input data type for '{name}'. Actual: ({actual}) , expected: ({expected})")
    return value
