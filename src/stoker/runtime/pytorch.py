"""Calling an engine with PyTorch's tensors: on their device and the current stream, with no copy and no wait."""

import threading
from typing import Any, Dict, List, Mapping, Optional, Sequence

from .abi import UNKNOWN
from .context import Context
from .errors import InputError
from .program import Program
from .session import with_own_ranks
from .signature import check_names, describe
from .tables import RANK_SUFFIX, Shape

_MOST_STREAMS = 8


def leaves_by_path(arguments: Mapping[str, Any]) -> Dict[str, Any]:
    """All that is in these arguments' lists, tuples and dictionaries, under names such as `x[0]`."""
    from torch.utils import _pytree

    return {
        name + _pytree.keystr(path): leaf
        for name, argument in arguments.items()
        for path, leaf in _pytree.tree_flatten_with_path(argument)[0]
    }


class TorchCaller:
    """`call` maps a module's arguments and results to the engine's tensors. With none, those are taken in order."""

    def __init__(self, program: Program, call: Optional[Mapping[str, Any]], structure: Any = None) -> None:
        import torch

        self._torch, self._program, self._call, self._structure = torch, program, call, structure
        self._inputs, self._outputs = program.directory.inputs, program.directory.outputs
        self._types = {tensor.name: getattr(torch, tensor.dtype.name, None) for tensor in program.tensors}
        self._host = torch.device("cpu")
        self._device = self._host if program.gpu is None else torch.device("cuda", program.gpu.ordinal)
        self._own = threading.local()
        names = [tensor.name for tensor in self._inputs]
        self._arguments = list(call["arguments"]) if call else names
        self._is_flat = not call or [call["inputs"].get(x, {}).get("name") for x in self._arguments] == names
        self._ranks_vary = any(tensor.name.endswith(RANK_SUFFIX) for tensor in self._outputs)
        probe = Context(program)
        self._places = {x.name: self._host if probe.is_on_host(x.name) else self._device for x in program.tensors}
        if call and call["structure"] and structure is None:
            from torch.utils import _pytree

            try:
                self._structure = _pytree.treespec_loads(call["structure"])
            except NotImplementedError as error:
                raise InputError(f"import the class of the module's results before calling it: {error}") from None

    def __call__(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        is_plain = self._is_flat and not keywords and len(arguments) == len(self._inputs)
        inputs = arguments if is_plain else self._flattened(arguments, keywords)
        results = self.run(inputs)
        if self._call is None:
            leaves = list(results.values())
        else:
            leaves = [
                each["constant"]
                if "constant" in each
                else results[each["name"]]
                if each["is_tensor"]
                else results[each["name"]].item()
                for each in self._call["outputs"]
            ]
        if self._structure is not None:
            return self._structure.unflatten(leaves)
        return leaves[0] if len(leaves) == 1 else tuple(leaves)

    def _flattened(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> List[Any]:
        named = dict(zip(self._arguments, arguments), **keywords)
        if len(named) != len(arguments) + len(keywords):
            raise InputError(f"the engine takes each of these arguments once: {', '.join(self._arguments)}.")
        if self._call is not None:
            leaves, wanted, named = leaves_by_path(named), self._call["inputs"], {}
            if leaves.keys() != wanted.keys():
                raise InputError(f"the engine was built for {', '.join(wanted)}, and is given {', '.join(leaves)}.")
            for path, each in wanted.items():
                if "constant" not in each:
                    named[each["name"]] = leaves[path]
                elif self._torch.is_tensor(leaves[path]) or leaves[path] != each["constant"]:
                    raise InputError(f"the engine was built for {path}={each['constant']!r}. Build another for this.")
        check_names(self._inputs, named)
        return [named[tensor.name] for tensor in self._inputs]

    def _context(self, stream: int) -> Context:
        """Runs on one context share its working memory, so each thread has one for each stream."""
        contexts: Dict[int, Context] = vars(self._own)  # type: ignore[assignment]
        if stream not in contexts:
            if len(contexts) >= _MOST_STREAMS:
                del contexts[next(iter(contexts))]
            contexts[stream] = Context(self._program)
        return contexts[stream]

    def run(self, inputs: Sequence[Any]) -> Dict[str, Any]:
        """The outputs by name, on the first input's device."""
        torch, places, types = self._torch, self._places, self._types
        stream = 0 if self._device is self._host else torch._C._cuda_getCurrentRawStream(self._device.index)
        context, held, home = self._context(stream), [], None
        for tensor, x in zip(self._inputs, inputs):
            name = tensor.name
            if not isinstance(x, torch.Tensor):
                if not isinstance(x, (int, float)):
                    raise InputError(f"input '{name}' must be a tensor, not {type(x).__name__}. `run` takes arrays.")
                x = torch.full([1] * len(tensor.shape), x, dtype=types[name])
            elif home is None:
                home = x.device
            if x.dtype != types[name]:
                raise InputError(f"input {describe(tensor)} is given {x.dtype}. Convert it with `to`.")
            if x.device != places[name] or not x.is_contiguous() or x.is_neg():
                x = x.detach().to(places[name]).resolve_neg().contiguous()
            held.append(x)
            context.set_shape(name, x.shape)
            context.set_address(name, x.data_ptr())
        results: Dict[str, Any] = {}

        def place(name: str, shape: Shape, count: int = 0) -> int:
            results[name] = torch.empty(shape, dtype=types[name], device=places[name])
            return int(results[name].data_ptr())

        is_late = False
        for tensor, shape in zip(self._outputs, context.output_shapes()):
            if UNKNOWN in shape:
                is_late = True
            elif tensor in self._inputs:
                results[tensor.name] = held[self._inputs.index(tensor)]
            else:
                context.set_address(tensor.name, place(tensor.name, shape))
        context.enqueue(stream, None, place if is_late else None)
        if is_late or (home is not None and home != self._device):
            results = {x.name: results[x.name].to(home or self._device) for x in self._outputs}
            context.synchronize(stream)
        return with_own_ranks(results) if self._ranks_vary else results
