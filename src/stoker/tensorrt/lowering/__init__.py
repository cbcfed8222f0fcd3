"""The meaning of each of TensorRT's layers, written in ONNX operators."""

from . import elementwise, indexing, quantizing, reductions, sequences, shaping, windows
from .registry import LOWERINGS

__all__ = ["LOWERINGS", "elementwise", "indexing", "quantizing", "reductions", "sequences", "shaping", "windows"]
