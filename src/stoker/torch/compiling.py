"""The backend. Each graph that TorchDynamo captures becomes an engine at its first call, or stays with PyTorch."""

from __future__ import annotations

import inspect
import logging
import operator
import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from stoker.api import build
from stoker.errors import ModelError, OptionError, UnsupportedError
from stoker.onnx.pytorch import export
from stoker.runtime import InputError
from stoker.spelling import suggestion
from stoker.torch.watching import Watch, addresses

_OPTIONS = inspect.signature(build).parameters.keys() - {"model", "example_inputs", "shapes", "state", "target"}
_MOST_VARIANTS = 8
"""Of one graph, for the values of its plain numbers."""
_MOST_CHANGES = 2
"""A weight that has changed so often becomes an input, since it will change again."""
_log = logging.getLogger("stoker")


def backend(
    graph: torch.fx.GraphModule, example_inputs: Sequence[Any], options: Mapping[str, Any] | None = None, **_: Any
) -> Callable[..., Any]:
    """`options` are those of `stoker.build`."""
    for name in (options or {}).keys() - _OPTIONS:
        raise OptionError(f"the backend has no option '{name}'.{suggestion(name, _OPTIONS)}")
    reason = _obstacle(graph)
    if reason is not None:
        _log.warning("PyTorch runs a graph of %d nodes itself, since %s", len(graph.graph.nodes), reason)
        return graph.forward  # type: ignore[no-any-return]
    return _Graph(graph, example_inputs, options or {})


def _examples(nodes: Any) -> list[Any]:
    return [node.meta.get("example_value") if isinstance(node, torch.fx.Node) else node for node in nodes]


def _obstacle(graph: torch.fx.GraphModule) -> str | None:
    inputs = _examples(graph.graph.find_nodes(op="placeholder"))
    outputs = [x for x in _examples(graph.graph.find_nodes(op="output")[0].args[0]) if isinstance(x, torch.Tensor)]
    if any(x.requires_grad and x.grad_fn for x in outputs):
        return "it needs gradients. Call the model under torch.no_grad() or torch.inference_mode()."
    switches = graph.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
    if switches and switches[-1].args[0] != torch.is_grad_enabled():
        return "it switches gradients on or off."
    given = {x.untyped_storage() for x in inputs if isinstance(x, torch.Tensor)}
    made = [x.untyped_storage() for x in outputs]
    if not outputs or len(given.union(made)) < len(given) + len(made):
        return "it returns nothing new, or tensors that share memory."
    return None


class _Bound(torch.nn.Module):  # type: ignore[misc]
    """The graph as a function of its varying tensors alone."""

    def __init__(self, graph: Any, fixed: Mapping[int, Any], places: Sequence[int], sizes: Mapping[int, Any]) -> None:
        super().__init__()
        self._run, self._places, self._sizes = graph.forward, places, sizes
        self._numbers = {place: x for place, x in fixed.items() if not isinstance(x, torch.Tensor)}
        self._weights = [place for place in fixed if place not in self._numbers]
        for place in self._weights:
            self.register_buffer(f"weight_{place}", fixed[place].detach().clone())

    def forward(self, *inputs: torch.Tensor) -> Any:
        found: dict[int, Any] = dict(zip(self._places, inputs, strict=True))
        found |= {place: getattr(self, f"weight_{place}") for place in self._weights}
        found |= {place: x() if callable(x) else x for place, x in self._numbers.items()}
        found |= {place: found[tensor].shape[axis] for place, (tensor, axis) in self._sizes.items()}
        return tuple(self._run(*(found[place] for place in sorted(found))))


@dataclass
class _Variant:
    watch: Watch
    engine: Any
    """None where PyTorch runs the graph."""


def _picker(places: Sequence[int]) -> Callable[[Sequence[Any]], Any]:
    return operator.itemgetter(
        *places if len(places) > 1 else [slice(places[0], places[0] + 1) if places else slice(0)]
    )


class _Graph:
    """TorchDynamo passes weights, sizes and plain numbers as arguments too, and shares a graph among modules."""

    def __init__(self, graph: torch.fx.GraphModule, examples: Sequence[Any], options: Mapping[str, Any]) -> None:
        self._graph, self._options = graph, options
        self._traced = _examples(graph.graph.find_nodes(op="placeholder"))
        tensors = [place for place, x in enumerate(examples) if isinstance(x, torch.Tensor)]
        axes = {str(size): (at, axis) for at in tensors for axis, size in enumerate(self._traced[at].shape)}
        sizes = ((at, x) for at, x in enumerate(self._traced) if isinstance(x, torch.SymInt) and x.node.expr.is_symbol)
        self._sizes = {at: axes[str(x)] for at, x in sizes if str(x) in axes}
        # A float comes as a tensor of no axes.
        floats = {at for at in tensors if examples[at].ndim == 0 and examples[at].dtype == torch.float64}
        self._numbers = sorted(floats | set(range(len(examples))) - {*tensors, *self._sizes})
        weights = [at for at in tensors if at not in floats and _is_weight(examples[at], self._traced[at])]
        self._tensors = [at for at in tensors if at not in floats]
        self._changes: Counter[int] = Counter()
        self._values: set[Any] = set()
        self._take_as_weights(weights)

    def _take_as_weights(self, places: list[int]) -> None:
        self._weights, self._inputs = places, [at for at in self._tensors if at not in places]
        self._pick_weights, self._pick_inputs = _picker(self._weights), _picker(self._inputs)
        self._variants: dict[Any, _Variant] = {}
        self._guess: weakref.ref[Any] | None = None
        """The only engine so far, on a GPU. It is started first, and the weights are checked while it runs."""

    def __call__(self, *arguments: Any) -> Any:
        guess, results = self._guess and self._guess(), None
        if guess is not None:
            try:
                results = guess(*self._pick_inputs(arguments))
            except InputError:
                guess = None
        weights = self._pick_weights(arguments)
        values = tuple(x.item() if torch.is_tensor(x := arguments[at]) else x for at in self._numbers)
        variant = self._variants.get(key := (addresses(weights), values))
        if variant is None or not variant.watch.holds(weights):
            self._guess = None
            variant = self._renewed(key, variant, arguments)
        if variant is not None and variant.engine is not None:
            if variant.engine is guess:
                return results
            is_only = len(self._variants) == 1 and variant.engine.device == "cuda"
            self._guess = weakref.ref(variant.engine) if is_only else None
            try:
                return variant.engine(*self._pick_inputs(arguments))
            except InputError as error:
                variant.engine = self._guess = None
                _log.warning("PyTorch runs a graph itself from now on, since the engine refuses its inputs: %s", error)
        return self._graph.forward(*arguments)

    def _renewed(self, key: Any, old: _Variant | None, arguments: Sequence[Any]) -> _Variant | None:
        if key[1] not in self._values and len(self._values) >= _MOST_VARIANTS:
            return None
        self._values.add(key[1])
        if len(self._values) == _MOST_VARIANTS and old is None:
            _log.warning("A graph has engines for %d values of its numbers. PyTorch runs any others.", _MOST_VARIANTS)
        watch = Watch(weights := self._pick_weights(arguments))
        if old is not None:
            changed = [
                at
                for at, *pair in zip(self._weights, watch.digests, old.watch.digests, strict=True)
                if len({*pair}) > 1
            ]
            if not changed or old.engine is None:
                old.watch = watch
                return old
            self._changes.update(changed)
            if any(self._changes[at] >= _MOST_CHANGES for at in changed):
                self._take_as_weights([at for at in self._weights if not self._changes[at]])
                return self._renewed((addresses(self._pick_weights(arguments)), key[1]), None, arguments)
        variants = self._variants
        variants[key] = variant = _Variant(watch, self._engine(arguments, key[1]))
        for x in weights if old is None else ():
            weakref.finalize(x.untyped_storage(), variants.pop, key, None)
        return variant

    def _engine(self, arguments: Sequence[Any], values: Sequence[Any]) -> Any:
        fixed: dict[int, Any] = {at: arguments[at] for at in self._weights}
        for at, value in zip(self._numbers, values, strict=True):
            is_tensor = torch.is_tensor(arguments[at])
            fixed[at] = (lambda value=value: torch.tensor(value, dtype=torch.float64)) if is_tensor else value
        inputs = tuple(self._pick_inputs(arguments))
        shapes = (enumerate(self._traced[at].shape) for at in self._inputs)
        free = tuple({at: torch.export.Dim.AUTO for at, n in shape if isinstance(n, torch.SymInt)} for shape in shapes)
        try:
            if not inputs:
                raise UnsupportedError("it reads only weights.")
            with torch.inference_mode(False):
                module = _Bound(self._graph, fixed, self._inputs, self._sizes).eval()
                exported = export(module, inputs, dynamic_shapes=(free,) if any(free) else None)
            return build(exported, **self._options)
        except ModelError as error:
            _log.warning("PyTorch runs a graph of %d nodes itself, since %s", len(self._graph.graph.nodes), error)
            return None


def _is_weight(x: torch.Tensor, traced: Any) -> bool:
    is_static = isinstance(x, torch.nn.Parameter) or getattr(x, "_dynamo_static_input_type", None) is not None
    return is_static and not any(isinstance(size, torch.SymInt) for size in traced.shape)
