"""PyTorch's modules and programs as source graphs, by PyTorch's own ONNX exporter.

The model's `meta` says how the function's arguments and results map to the graph's; `runtime/pytorch.py` reads that.
"""

from __future__ import annotations

import contextlib
import inspect
import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx_ir

from stoker.errors import ModelError, OptionError, UnsupportedError
from stoker.runtime.pytorch import leaves_by_path

CALL = "stoker.call"
_log = logging.getLogger("stoker")


@dataclass(frozen=True)
class Export:
    model: onnx_ir.Model
    result_structure: Any = None
    arguments: Mapping[str, Any] = field(default_factory=dict)
    """The examples, by name."""
    call: Callable[[Mapping[str, Any]], Any] | None = None
    """Runs what was exported in PyTorch, on such arguments."""

    @property
    def device(self) -> str:
        """That of the first example."""
        places = (str(x.device) for x in leaves_by_path(self.arguments).values() if hasattr(x, "device"))
        return next(places, "auto")


@contextlib.contextmanager
def _exporting() -> Iterator[None]:
    try:
        import onnxscript  # noqa: F401
        import torch  # noqa: F401
    except ImportError as error:
        raise ModelError(f"a PyTorch model needs {error.name}. Install Stoker with its [torch] extra.") from None
    try:
        yield
    except (OptionError, ModelError):
        raise
    except Exception as error:  # Tracing runs the user's code, which may raise anything.
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        reason = "\n  ".join(str(cause).strip().splitlines()[:3])[:600]
        raise UnsupportedError(
            f"PyTorch cannot export the model: {type(cause).__name__}: {reason}\n"
            '  torch.export.export shows more. torch.compile(model, backend="stoker") leaves such parts to PyTorch.'
        ) from error


def load_program(path: str) -> Export:
    with _exporting():
        import torch

        return export(torch.export.load(path))


def export(source: Any, example_inputs: Any = None, shapes: Any = None, dynamic_shapes: Any = None) -> Export:
    """Of a module with its examples, an `ExportedProgram` or an `ONNXProgram`."""
    with _exporting():
        import torch

        is_module = isinstance(source, torch.nn.Module) and not isinstance(source, torch.jit.ScriptModule)
        if not (is_module or isinstance(source, torch.export.ExportedProgram | torch.onnx.ONNXProgram)):
            raise ModelError(f"a {type(source).__name__} cannot be exported. Pass the torch.nn.Module itself.")
        if is_module != (example_inputs is not None):
            raise OptionError("a PyTorch module, and nothing else, needs example_inputs=(x, ...) to be exported.")
        program = _traced(source, example_inputs, shapes, dynamic_shapes) if is_module else source
        if isinstance(program, torch.onnx.ONNXProgram):
            converted, program = program, program.exported_program
        else:
            converted = torch.onnx.export(program, dynamo=True, verbose=False, output_names=_output_names(program))
        model = converted.model.clone()
        if program is None:
            return Export(model)
        _refuse_mutation(converted.exported_program or program)
        names = _argument_names(program)
        model.meta[CALL] = _call_of(program, names, model)
        if program.example_inputs is None and not is_module:
            return Export(model)
        arguments, keywords = _split(example_inputs) if is_module else program.example_inputs
        function, count = source if is_module else program.module(), len(arguments)

        def call(given: Mapping[str, Any]) -> Any:
            return function(*(given[name] for name in names[:count]), **{name: given[name] for name in keywords})

        return Export(model, program.call_spec.out_spec, dict(zip(names, arguments, strict=False)) | keywords, call)


def _split(examples: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(examples, Mapping):
        return (), dict(examples)
    return (tuple(examples) if isinstance(examples, tuple | list) else (examples,)), {}


def _traced(module: Any, examples: Any, shapes: Any, dynamic_shapes: Any) -> Any:
    import torch
    from torch.utils import _pytree

    if any(part.training and re.search("Dropout|BatchNorm", type(part).__name__) for part in module.modules()):
        _log.warning("The module is in training mode, and is exported as it is. You may want module.eval().")
    arguments, keywords = _split(examples)
    # One tensor that is given twice would be taken for one input.
    arguments, keywords = _pytree.tree_map_only(torch.Tensor, lambda x: x.detach().clone(), (arguments, keywords))
    if shapes and dynamic_shapes is None:
        bound = inspect.signature(module.forward).bind(*arguments, **keywords)
        named = {**bound.arguments, **keywords}
        dynamic_shapes = torch.export.ShapesCollection()
        for path, x in leaves_by_path(named).items():
            if isinstance(x, torch.Tensor):
                dynamic_shapes[x] = _freed(x, _name_of(path), [shapes] if isinstance(shapes, Mapping) else shapes)
    with torch.no_grad():
        return torch.export.export(module, arguments, keywords, dynamic_shapes=dynamic_shapes, strict=False)


def _name_of(path: str) -> str:
    """The exporter's name for an argument, or for a tensor inside one."""
    return re.sub(r"\W+", "_", path).strip("_").lower()


def _freed(x: Any, name: str, profiles: Sequence[Mapping[str, Any]]) -> dict[int, Any]:
    """The axes on which the profiles allow more than the example's size. The example grows where that is 1."""
    import torch

    given = [profile[name] for profile in profiles if name in profile]
    listed = [shape for each in given for shape in (each if len(each) and hasattr(each[0], "__len__") else [each])]
    if any(len(shape) != x.ndim for shape in listed):
        raise OptionError(f"the example of input '{name}' has shape {list(x.shape)}, so it cannot be {listed[0]}.")
    free = [axis for axis in range(x.ndim) if any(shape[axis] != x.shape[axis] for shape in listed)]
    # The exporter takes a size of 1 for a constant.
    if any(x.shape[axis] == 1 for axis in free):
        x.data = x.repeat([2 if axis in free and size == 1 else 1 for axis, size in enumerate(x.shape)])
    return dict.fromkeys(free, torch.export.Dim.AUTO)


def _output_names(program: Any) -> list[str]:
    """After their places in the result. The exporter's own change with the shapes."""
    structure = program.call_spec.out_spec
    paths = leaves_by_path({"output": structure.unflatten(range(structure.num_leaves))})
    results = [spec for spec in program.graph_signature.output_specs if spec.kind.name == "USER_OUTPUT"]
    return [_name_of(path) for path, at in paths.items() if type(results[at].arg).__name__ != "ConstantArgument"]


def _refuse_mutation(program: Any) -> None:
    if changed := [spec.target for spec in program.graph_signature.output_specs if "MUTATION" in spec.kind.name]:
        raise UnsupportedError(
            f"the model changes '{changed[0]}' as it runs, which an engine cannot do.\n"
            "  Call module.eval() first, or return the new value instead."
        )


def _argument_names(program: Any) -> list[str]:
    """Positional ones first."""
    arguments, keywords = program.call_spec.in_spec.unflatten([None] * program.call_spec.in_spec.num_leaves)
    names = program.module_call_graph[0].signature.forward_arg_names or []
    return [*(names[at] if at < len(names) else f"args_{at}" for at in range(len(arguments))), *keywords]


def _call_of(program: Any, names: Sequence[str], model: onnx_ir.Model) -> dict[str, Any]:
    from torch.utils import _pytree

    def leaves(specs: Sequence[Any], values: Sequence[onnx_ir.Value]) -> list[dict[str, Any]]:
        tensors, found = iter(values), []
        for spec in (spec for spec in specs if spec.kind.name in ("USER_INPUT", "USER_OUTPUT")):
            kind = type(spec.arg).__name__
            is_constant = kind == "ConstantArgument"
            found.append(
                {"constant": spec.arg.value}
                if is_constant
                else {"name": next(tensors).name, "is_tensor": kind == "TensorArgument"}
            )
        return found

    signature, (in_spec, out_spec) = program.graph_signature, program.call_spec
    arguments, keywords = in_spec.unflatten(range(in_spec.num_leaves))
    inputs = leaves(signature.input_specs, model.graph.inputs)
    paths = leaves_by_path(dict(zip(names, arguments, strict=False)) | keywords)
    try:
        structure = _pytree.treespec_dumps(out_spec)
    except NotImplementedError:
        structure = None
    return {
        "arguments": list(names),
        "inputs": {path: inputs[number] for path, number in paths.items()},
        "outputs": leaves(signature.output_specs, model.graph.outputs),
        "structure": structure,
    }
