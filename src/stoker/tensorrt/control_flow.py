"""`ILoop` and `IIfConditional`, and the layers that mark their boundaries."""

from __future__ import annotations

from typing import Any

from stoker.runtime.tensorrt import LayerType, LoopOutput, TripLimit
from stoker.runtime.tensorrt.logger import report_misuse

from .constructs import trip_limit
from .layer import ILayer, Setting, append_layer
from .records import Construct, Network
from .tensor import ITensor, stored


class ILoopBoundaryLayer(ILayer):
    __slots__ = ()

    @property
    def loop(self) -> ILoop:
        """A parsed loop is one layer, so it has only a name to show."""
        return ILoop(self._network, self._layer.construct or Construct(self._layer.name, is_loop=True))


class ITripLimitLayer(ILoopBoundaryLayer, kind=LayerType.TRIP_LIMIT):
    __slots__ = ()
    kind = Setting(TripLimit.COUNT)


class IRecurrenceLayer(ILoopBoundaryLayer, kind=LayerType.RECURRENCE, most_inputs=2):
    __slots__ = ()


class IIteratorLayer(ILoopBoundaryLayer, kind=LayerType.ITERATOR):
    __slots__ = ()
    axis = Setting(0)
    reverse = Setting(False)


class ILoopOutputLayer(ILoopBoundaryLayer, kind=LayerType.LOOP_OUTPUT, most_inputs=2):
    __slots__ = ()
    kind = Setting(LoopOutput.LAST_VALUE)
    axis = Setting(0)


class IIfConditionalBoundaryLayer(ILayer):
    __slots__ = ()

    @property
    def conditional(self) -> IIfConditional:
        return IIfConditional(self._network, self._layer.construct or Construct(self._layer.name, is_loop=False))


class IConditionLayer(IIfConditionalBoundaryLayer, kind=LayerType.CONDITION):
    __slots__ = ()


class IIfConditionalInputLayer(IIfConditionalBoundaryLayer, kind=LayerType.CONDITIONAL_INPUT):
    __slots__ = ()


class IIfConditionalOutputLayer(IIfConditionalBoundaryLayer, kind=LayerType.CONDITIONAL_OUTPUT):
    __slots__ = ()


class _ConstructView:
    name = stored("_construct", "name", str)

    def __init__(self, network: Network, construct: Construct) -> None:
        self._network = network
        self._construct = construct

    def _add(self, layer_type: LayerType, inputs: list[ITensor], outputs: int = 1, **settings: Any) -> Any:
        view = append_layer(self._network, layer_type, inputs, outputs, **settings)
        if view is not None:
            view._layer.construct = self._construct
            self._construct.boundaries.append(view._layer)
            self._network.changed(tensor for layer in self._construct.boundaries for tensor in layer.outputs)
        return view


class ILoop(_ConstructView):
    def add_trip_limit(self, tensor: ITensor, kind: TripLimit) -> Any:
        if trip_limit(self._construct, kind) is not None:
            report_misuse(self._network.logger, "ILoop::addTripLimit", f"'{self.name}' already has a {kind}")
            return None
        return self._add(LayerType.TRIP_LIMIT, [tensor], 0, kind=kind)

    def add_recurrence(self, initial_value: ITensor) -> Any:
        return self._add(LayerType.RECURRENCE, [initial_value])

    def add_iterator(self, tensor: ITensor, axis: int = 0, reverse: bool = False) -> Any:
        return self._add(LayerType.ITERATOR, [tensor], axis=axis, reverse=reverse)

    def add_loop_output(self, tensor: ITensor, kind: LoopOutput, axis: int = 0) -> Any:
        return self._add(LayerType.LOOP_OUTPUT, [tensor], kind=kind, axis=axis)


class IIfConditional(_ConstructView):
    def set_condition(self, condition: ITensor) -> Any:
        if self._construct.layers(LayerType.CONDITION):
            report_misuse(self._network.logger, "IIfConditional::setCondition", f"'{self.name}' already has one")
            return None
        return self._add(LayerType.CONDITION, [condition], 0)

    def add_input(self, input: ITensor) -> Any:
        return self._add(LayerType.CONDITIONAL_INPUT, [input])

    def add_output(self, true_subgraph_output: ITensor, false_subgraph_output: ITensor) -> Any:
        return self._add(LayerType.CONDITIONAL_OUTPUT, [true_subgraph_output, false_subgraph_output])
