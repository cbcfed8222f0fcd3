"""Reading, checking and importing ONNX models. ONNX's names and opsets go no further than this package."""

from stoker.onnx.deferring import import_onnx_ir

import_onnx_ir()
