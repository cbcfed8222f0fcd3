"""TensorRT's Python API, for releases 7 to 11 at once: `import stoker.tensorrt as trt`."""

import sys

from stoker.runtime import tensorrt as _runtime
from stoker.runtime.tensorrt import *  # noqa: F403

from .algorithms import IAlgorithmVariant
from .builder import Builder
from .builder import Runtime as Runtime
from .config import IBuilderConfig
from .control_flow import (
    IConditionLayer,
    IIfConditional,
    IIfConditionalBoundaryLayer,
    IIfConditionalInputLayer,
    IIfConditionalOutputLayer,
    IIteratorLayer,
    ILoop,
    ILoopBoundaryLayer,
    ILoopOutputLayer,
    IRecurrenceLayer,
    ITripLimitLayer,
)
from .layer import ILayer
from .layer_classes import (
    IActivationLayer,
    IAssertionLayer,
    ICastLayer,
    IConcatenationLayer,
    IConstantLayer,
    IConvolutionLayer,
    ICumulativeLayer,
    IDeconvolutionLayer,
    IDequantizeLayer,
    IDynamicQuantizeLayer,
    IEinsumLayer,
    IElementWiseLayer,
    IFillLayer,
    IFullyConnectedLayer,
    IGatherLayer,
    IGridSampleLayer,
    IIdentityLayer,
    ILRNLayer,
    IMatrixMultiplyLayer,
    INMSLayer,
    INonZeroLayer,
    INormalizationLayer,
    IOneHotLayer,
    IPaddingLayer,
    IParametricReLULayer,
    IPluginV2Layer,
    IPluginV3Layer,
    IPoolingLayer,
    IQuantizeLayer,
    IRaggedSoftMaxLayer,
    IReduceLayer,
    IResizeLayer,
    IReverseSequenceLayer,
    IScaleLayer,
    IScatterLayer,
    ISelectLayer,
    IShapeLayer,
    IShuffleLayer,
    ISliceLayer,
    ISoftMaxLayer,
    ISqueezeLayer,
    ITopKLayer,
    IUnaryLayer,
    IUnsqueezeLayer,
)
from .network import INetworkDefinition
from .parser import OnnxParser, ParserError
from .plugin_layers import IPluginCreator, IPluginV2
from .plugin_tracing import DimsExprs, IDimensionExpr, IExprBuilder
from .profile import IOptimizationProfile
from .refitter import OnnxParserRefitter, Refitter
from .sequence_layers import (
    IAttention,
    IAttentionBoundaryLayer,
    IAttentionInputLayer,
    IAttentionOutputLayer,
    IKVCacheUpdateLayer,
    IRNNv2Layer,
    IRotaryEmbeddingLayer,
)
from .tensor import ITensor
from .timing import ITimingCache

__version__ = _runtime.__version__

tensorrt = sys.modules[__name__]
"""TensorRT defines its classes in a module of this name, and scripts spell them as their errors do."""

__all__ = [
    "Builder",
    "DimsExprs",
    "IActivationLayer",
    "IAlgorithmVariant",
    "IAssertionLayer",
    "IAttention",
    "IAttentionBoundaryLayer",
    "IAttentionInputLayer",
    "IAttentionOutputLayer",
    "IBuilderConfig",
    "ICastLayer",
    "IConcatenationLayer",
    "IConditionLayer",
    "IConstantLayer",
    "IConvolutionLayer",
    "ICumulativeLayer",
    "IDeconvolutionLayer",
    "IDequantizeLayer",
    "IDimensionExpr",
    "IDynamicQuantizeLayer",
    "IEinsumLayer",
    "IElementWiseLayer",
    "IExprBuilder",
    "IFillLayer",
    "IFullyConnectedLayer",
    "IGatherLayer",
    "IGridSampleLayer",
    "IIdentityLayer",
    "IIfConditional",
    "IIfConditionalBoundaryLayer",
    "IIfConditionalInputLayer",
    "IIfConditionalOutputLayer",
    "IIteratorLayer",
    "IKVCacheUpdateLayer",
    "ILRNLayer",
    "ILayer",
    "ILoop",
    "ILoopBoundaryLayer",
    "ILoopOutputLayer",
    "IMatrixMultiplyLayer",
    "INMSLayer",
    "INetworkDefinition",
    "INonZeroLayer",
    "INormalizationLayer",
    "IOneHotLayer",
    "IOptimizationProfile",
    "IPaddingLayer",
    "IParametricReLULayer",
    "IPluginCreator",
    "IPluginV2",
    "IPluginV2Layer",
    "IPluginV3Layer",
    "IPoolingLayer",
    "IQuantizeLayer",
    "IRNNv2Layer",
    "IRaggedSoftMaxLayer",
    "IRecurrenceLayer",
    "IReduceLayer",
    "IResizeLayer",
    "IReverseSequenceLayer",
    "IRotaryEmbeddingLayer",
    "IScaleLayer",
    "IScatterLayer",
    "ISelectLayer",
    "IShapeLayer",
    "IShuffleLayer",
    "ISliceLayer",
    "ISoftMaxLayer",
    "ISqueezeLayer",
    "ITensor",
    "ITimingCache",
    "ITopKLayer",
    "ITripLimitLayer",
    "IUnaryLayer",
    "IUnsqueezeLayer",
    "OnnxParser",
    "OnnxParserRefitter",
    "ParserError",
    "Refitter",
]
__all__ += _runtime.__all__
