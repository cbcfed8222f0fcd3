"""Where applications look for onnxruntime's errors."""

from stoker.onnxruntime.capi import onnxruntime_pybind11_state

__all__ = ["onnxruntime_pybind11_state"]
