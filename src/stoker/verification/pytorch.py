"""A PyTorch module as the judge of the engine that was made from it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from stoker.ir.dtypes import Array, dtype_named
from stoker.onnx.pytorch import CALL, Export
from stoker.runtime.pytorch import leaves_by_path
from stoker.verification.reference import Reference, ReferenceFailure


def _array(x: Any) -> Array:
    import torch

    if not isinstance(x, torch.Tensor):
        return np.asarray(x)
    raw: Array = x.detach().to("cpu", copy=True).contiguous().reshape(-1).view(torch.uint8).numpy()
    return raw.view(dtype_named(str(x.dtype).removeprefix("torch."))).reshape(x.shape)


class ModuleReference(Reference):
    name = "PyTorch"

    def __init__(self, export: Export) -> None:
        assert export.call is not None
        self._export, self._function, self._call = export, export.call, export.model.meta[CALL]
        self.stood_in_for, self.sorted = {}, set()

    def examples(self) -> dict[str, Array]:
        leaves = leaves_by_path(self._export.arguments)
        return {each["name"]: _array(leaves[path]) for path, each in self._call["inputs"].items() if "name" in each}

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        import torch
        from torch.utils import _pytree

        def given(path: str, example: Any) -> Any:
            if not isinstance(example, torch.Tensor):
                return example
            array = np.array(inputs[self._call["inputs"][path]["name"]], order="C")
            raw = torch.from_numpy(array.reshape(-1).view(np.uint8))
            return raw.view(example.dtype).reshape(array.shape).to(example.device)

        leaves = [given(*item) for item in leaves_by_path(self._export.arguments).items()]
        arguments = _pytree.tree_structure(dict(self._export.arguments)).unflatten(leaves)
        try:
            # PyTorch's convolutions use TF32 unless they are told not to.
            with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
                results = _pytree.tree_leaves(self._function(arguments))
        except Exception as error:
            raise ReferenceFailure(f"PyTorch cannot run the module on these inputs: {error}") from None
        return {
            each["name"]: _array(x) for each, x in zip(self._call["outputs"], results, strict=True) if "name" in each
        }
