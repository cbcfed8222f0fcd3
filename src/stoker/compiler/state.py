"""The options `state`, `capacity` and `logits`: which outputs feed which inputs, and how a sequence starts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import onnx_ir

from stoker.compiler import sizing
from stoker.compiler.options import BuildOptions
from stoker.compiler.profiles import Profile
from stoker.errors import OptionError
from stoker.ir import functions, shaping, sizes
from stoker.ir.graph import Graph, Model, Value
from stoker.ir.primitives import If
from stoker.ir.sizes import Size, Symbol
from stoker.ir.trace import Trace
from stoker.onnx.inputs import graph_inputs
from stoker.onnx.state import has_past
from stoker.optimize.caches import Cache, change_in_branches, find_caches, multiplied_types, with_caches
from stoker.optimize.flow import users_of
from stoker.optimize.precision import choose_widths
from stoker.runtime.abi import Start
from stoker.runtime.tables import CACHE_FLAG, LENGTH_SUFFIX, NEXT_TOKEN, UNDO_SUFFIX, Link
from stoker.samples import covers_past, paired_by_name
from stoker.spelling import suggestion

_DEFAULT_CAPACITY = 4096
_USUAL_PAST, _USUAL_PROMPT = 1023, 512


def read_pairs(state: object, model: onnx_ir.Model) -> dict[str, str]:
    """By output, the input that it feeds."""
    inputs, outputs = ([x.name or "" for x in side] for side in (graph_inputs(model.graph), model.graph.outputs))
    if state is None or state is False:
        return {}
    if state is True or state == "auto":
        return _automatic_pairs(inputs, outputs)
    if not isinstance(state, Mapping):
        raise OptionError(f'state must be "auto", or map each output to the input that it feeds, not {state!r}.')
    for kind, given, names in (("output", list(state), outputs), ("input", list(state.values()), inputs)):
        for name in given:
            if name not in names:
                listed = ", ".join(map(repr, names[:12])) + ", ..." * (len(names) > 12)
                raise OptionError(
                    f"state maps each output to the input that it feeds, and the model has no {kind} named {name!r}."
                    f"{suggestion(str(name), names)} Its {kind}s: {listed}."
                )
            if given.count(name) > 1:
                raise OptionError(f"state has two outputs feed the input '{name}'. Leave one out.")
    return dict(state)


def _automatic_pairs(inputs: Sequence[str], outputs: Sequence[str]) -> dict[str, str]:
    pairs = paired_by_name(inputs, outputs)
    if not pairs:
        raise OptionError(
            "state=\"auto\" pairs outputs such as 'present.0.key' with inputs such as 'past_key_values.0.key', and the "
            "model has none.\n  Name them, as in state={OUTPUT: INPUT} (--state OUTPUT=INPUT), or export it with "
            "its cache (optimum's task text-generation-with-past)."
        )
    return pairs


def from_empty(profiles: Sequence[Profile], pairs: Mapping[str, str]) -> list[Profile]:
    """A sequence starts with nothing, whatever a profile gives as the least size of its state."""

    def lowered(least: tuple[int, ...], optimum: tuple[int, ...], most: tuple[int, ...]) -> Any:
        return tuple(0 if n < most[axis] else n for axis, n in enumerate(least)), optimum, most

    return [
        {name: lowered(*shapes) if name in pairs.values() else shapes for name, shapes in profile.items()}
        for profile in profiles
    ]


def _last(logits: Value) -> Value:
    return shaping.narrow(logits, 1, logits.shape[1] - 1, 1)


def with_last_logits(model: Model, pairs: Mapping[str, str]) -> Model:
    """Cuts the logits down to the last position's, and adds the greedy choice among them."""
    outputs = dict(zip(model.output_names, model.graph.outputs, strict=True))
    name = "logits" if "logits" in outputs else next((name for name in outputs if name not in pairs), "")
    if name not in outputs or outputs[name].rank != 3 or NEXT_TOKEN in outputs:
        raise OptionError(
            "logits=\"last\" needs an output of shape [batch, position, token] that is named 'logits' or comes first, "
            f"and none named '{NEXT_TOKEN}'."
        )
    with Trace() as trace:
        trace.nodes += model.graph.nodes
        x = outputs[name]
        is_merged = isinstance(x.primitive, If) and not x.primitive.symbols and users_of(model.graph)[x] == [None]
        shaping.require(sizes.less(0, x.shape[1]), "there is no last position among {}: give a token", x.shape[1])
        outputs[name] = last = change_in_branches(x, _last, _last) if is_merged else _last(x)
        outputs[NEXT_TOKEN] = shaping.squeeze(functions.arg_extreme("max", last, 2), 1, 2)
        return Model(trace.finish(model.graph.inputs, list(outputs.values())), model.input_names, tuple(outputs))


class Stateful(NamedTuple):
    """`header` holds what the later stages and the runtime need, so that code can be made again from the file."""

    model: Model
    profiles: list[Profile]
    header: dict[str, Any]


def with_state(
    model: Model, source: onnx_ir.Model, pairs: Mapping[str, str], profiles: Sequence[Profile], options: BuildOptions
) -> Stateful:
    inputs = dict(zip(model.input_names, model.graph.inputs, strict=True))
    later_step = has_past(inputs, pairs.values())
    scattered = [
        x.name or "" for x in source.graph.inputs if any(n.op_type == "GroupQueryAttention" for n in x.consumers())
    ]
    caches = find_caches(model, pairs, scattered, later_step)
    _check_pairs(model, pairs, caches)
    types = multiplied_types(*choose_widths(model.graph, options.precision, options.device, options.peaks))
    new = with_caches(model, caches, types, later_step)
    if later_step is not None:
        kept = {name: x for name, x in zip(new.input_names, new.graph.inputs, strict=True) if name != CACHE_FLAG}
        new = Model(Graph(tuple(kept.values()), new.graph.nodes, new.graph.outputs), (*kept,), new.output_names)
    layout = _Layout(model, new, pairs, caches, options.capacity)
    optimum = sizing.complete(model, layout.at_step(1, _USUAL_PAST) or sizing.size_hints(model, profiles))
    state = {
        "pairs": dict(pairs),
        "capacity": layout.capacity,
        "links": layout.links(),
        "resident": layout.resident(),
        "is_merged": later_step is not None,
        "has_next_token": options.logits == "last",
        "points": layout.points(profiles),
    }
    shapes = {name: [sizes.evaluate(extent, optimum) for extent in x.shape] for name, x in inputs.items()}
    others = [{name: each for name, each in profile.items() if name not in pairs.values()} for profile in profiles]
    header = {"state": state, "usual_shapes": shapes, "rows_independent": False}
    return Stateful(new, [profile for profile in others if profile], header)


def _outgrows(old: Size, new: Size) -> bool:
    return isinstance(old, int) and new != old and (isinstance(new, int) or sizes.at_most(old, new))


def _check_pairs(model: Model, pairs: Mapping[str, str], caches: Sequence[Cache]) -> None:
    inputs = dict(zip(model.input_names, model.graph.inputs, strict=True))
    outputs = dict(zip(model.output_names, model.graph.outputs, strict=True))
    for output, name in pairs.items():
        past, present = inputs[name], outputs[output]
        fits = past.dtype == present.dtype and past.rank == present.rank
        fixed = [axis for axis in range(past.rank * fits) if _outgrows(past.shape[axis], present.shape[axis])]
        if not fits or (fixed and not any(cache.input == name for cache in caches)):
            step = f"Export the model with axis {fixed[0]} of '{name}' dynamic." if fixed else "Check the pair."
            raise OptionError(
                f"output '{output}' is {present.type}, and cannot feed input '{name}', {past.type}. {step}"
            )


class _Layout:
    """The tensors of a model with caches, beside those that it had."""

    def __init__(
        self, old: Model, new: Model, pairs: Mapping[str, str], caches: Sequence[Cache], capacity: int | None
    ) -> None:
        self._new, self._pairs, self._caches = new, dict(pairs), {cache.input: cache for cache in caches}
        self._before = dict(zip(old.input_names, old.graph.inputs, strict=True))
        self._inputs = dict(zip(new.input_names, new.graph.inputs, strict=True))
        self._outputs = dict(zip(new.output_names, new.graph.outputs, strict=True))
        self._pairs |= {
            output + LENGTH_SUFFIX: name + LENGTH_SUFFIX
            for output, name in pairs.items()
            if name + LENGTH_SUFFIX in self._inputs
        }
        self._others = {name: x for name, x in self._inputs.items() if name not in self._pairs.values()}
        self._lengths = {_symbol(x.shape[1]): name for name, x in self._inputs.items() if name not in self._before}
        rows = {size for cache in caches for node in cache.updates for size in node.inputs[1].shape}
        lengths = [self._before[each.input].shape[each.axis] for each in caches if each.axis is not None]
        self._totals = {
            symbol: name
            for name, x in self._others.items()
            if lengths and x.rank and (symbol := sizes.as_symbol(x.shape[-1])) and covers_past(name, symbol.name)
            if symbol.size not in rows and symbol not in self._lengths
        }
        # How many positions a step adds. A model that scatters is taken to have them where attention does.
        self._counts = [
            node.inputs[1].shape[-2 if cache.axis is None else cache.axis]
            for cache in caches
            for node in cache.updates
            if cache.axis is not None or node.inputs[1].rank > 2
        ]
        self._step_names = {symbol.name for symbol in sizes.symbols_of(self._counts)}
        limits = [int(symbol.high) for symbol in self._lengths if symbol.high < sizes.LARGEST]
        self.capacity = capacity or max(limits, default=_DEFAULT_CAPACITY)

    def links(self) -> list[Link]:
        numbers = {name: at for at, name in enumerate(self._inputs)}
        results = {name: at for at, name in enumerate(self._outputs, len(numbers))}
        links = []
        for output, name in self._pairs.items():
            cache, seen = self._caches.get(name), self._before.get(name, self._inputs[name])
            axis = -1 if cache is None or cache.axis is None else cache.axis
            length = numbers[self._lengths[_symbol(seen.shape[axis])]] if axis >= 0 else -1
            starts = tuple(self._start(name, output, at) for at in range(seen.rank))
            undo = results.get(output + UNDO_SUFFIX, -1)
            links.append(Link(numbers[name], results[output], undo, length, axis, seen.dtype.name, starts))
        return links

    def _start(self, name: str, output: str, axis: int) -> tuple[int, int]:
        extent, after = self._inputs[name].shape[axis], self._outputs[output].shape[axis]
        if isinstance(extent, int):
            return Start.FIXED, extent
        symbol, cache = _symbol(extent), self._caches.get(name)
        if cache is not None and axis == cache.axis:
            return Start.CAPACITY, 0
        if symbol in self._lengths:
            return Start.GROWING, 0
        free = [
            (found, list(self._inputs).index(other), at)
            for other, x in self._others.items()
            for at, size in enumerate(x.shape)
            if (found := sizes.as_symbol(size))
        ]
        alike = sorted((each for each in free if each[0].name == symbol.name), key=lambda each: each[0] is not symbol)
        if isinstance(after, int) and not alike:
            return Start.FIXED, after
        if not alike and not _keeps_size(symbol, after):
            return Start.GROWING, int(symbol.low)
        if not alike and cache is not None and axis:
            return Start.CAPACITY, 0
        batch = next(iter(alike or (each for each in free if each[2] == 0)), None)
        return (Start.FIXED, max(int(symbol.low), 1)) if batch is None else batch[1:]

    def resident(self) -> list[tuple[str, int]]:
        """The axes that grow from step to step, each as an input and its axis."""
        return [(name, self._inputs[name].rank - 1) for name in (*self._lengths.values(), *self._totals.values())]

    def at_step(self, count: int, past: int) -> dict[Symbol, int]:
        """The sizes in a step of about `count` new positions after `past` old ones."""

        def near(symbol: Symbol, size: int) -> int:
            return int(min(max(size, symbol.low), symbol.high))

        free = sizes.symbols_of(size for x in self._others.values() for size in x.shape[x.rank > 1 :])
        steps = {symbol: near(symbol, min(count, self.capacity)) for symbol in free if symbol.name in self._step_names}
        fixed = [size for size in self._counts if isinstance(size, int)]
        count = min(steps.values(), default=max(fixed, default=1))
        past = min([max(self.capacity - count, 0), *(near(symbol, past) for symbol in self._lengths)])
        totals = {symbol: near(symbol, past + count) for symbol in self._totals}
        return steps | dict.fromkeys(self._lengths, past) | totals

    def points(self, profiles: Sequence[Profile]) -> list[dict[str, list[int]]]:
        """The shapes to tune for: a step of decoding, and a prefill. Other state is tuned like any input."""
        room = {
            symbol: self.capacity
            for link in self.links()
            for extent, (kind, _) in zip(self._new.graph.inputs[link.input].shape, link.starts, strict=True)
            if kind == Start.CAPACITY and (symbol := sizes.as_symbol(extent)) and symbol.high >= self.capacity
        }
        given = (
            sizing.given_sizes(self._new, {x: n for x, n in profiles[0].items() if x in self._others}, 1)
            if profiles
            else {}
        )
        steps = (self.at_step(1, _USUAL_PAST), self.at_step(_USUAL_PROMPT, 0)) if self._caches else ()
        points = (sizing.complete(self._new, given | room | step) for step in steps)
        return [{name: [sizes.evaluate(n, at) for n in x.shape] for name, x in self._inputs.items()} for at in points]


def _symbol(size: Size) -> Symbol:
    symbol = sizes.as_symbol(size)
    assert symbol is not None
    return symbol


def _keeps_size(symbol: Symbol, after: Size) -> bool:
    """Whether a step leaves an axis as long as it was, when all sizes are equal. So it is with a batch."""
    trial = {each: int(min(max(3, each.low), each.high)) for each in sizes.symbols_of([symbol.size, after])}
    return sizes.evaluate(after, trial) == trial[symbol]
