"""The class of each kind of layer: its settings and their defaults. `lowering` holds their meaning."""

import numpy as np

from stoker.runtime.tensorrt import (
    ActivationType,
    BoundingBoxFormat,
    CumulativeOperation,
    DataType,
    Dims,
    ElementWiseOperation,
    FillOperation,
    GatherMode,
    InterpolationMode,
    LayerType,
    MatrixOperation,
    PaddingMode,
    Permutation,
    PoolingType,
    ReduceOperation,
    ResizeCoordinateTransformation,
    ResizeRoundMode,
    ResizeSelector,
    SampleMode,
    ScaleMode,
    ScatterMode,
    TopKOperation,
    UnaryOperation,
    Weights,
)

from .layer import ILayer, Setting, alias


class _Windowed(ILayer):
    __slots__ = ()
    stride_nd = Setting(Dims())
    pre_padding = Setting(Dims())
    post_padding = Setting(Dims())
    padding_mode = Setting(PaddingMode.EXPLICIT_ROUND_DOWN)
    padding_nd = padding = alias("pre_padding", "post_padding")
    stride = alias("stride_nd")


class _Convolving(_Windowed):
    __slots__ = ()
    kernel_size_nd = Setting(Dims())
    dilation_nd = Setting(Dims())
    num_output_maps = Setting(0)
    num_groups = Setting(1)
    kernel = Setting(Weights(), replaces=1)
    bias = Setting(Weights(), replaces=2)
    kernel_size = alias("kernel_size_nd")
    dilation = alias("dilation_nd")


class IConvolutionLayer(_Convolving, kind=LayerType.CONVOLUTION, most_inputs=3):
    __slots__ = ()


class IDeconvolutionLayer(_Convolving, kind=LayerType.DECONVOLUTION, most_inputs=3):
    __slots__ = ()


class IPoolingLayer(_Windowed, kind=LayerType.POOLING):
    __slots__ = ()
    type = Setting(PoolingType.MAX)
    window_size_nd = Setting(Dims())
    blend_factor = Setting(0.0)
    average_count_excludes_padding = Setting(True)
    window_size = alias("window_size_nd")


class IFullyConnectedLayer(ILayer, kind=LayerType.FULLY_CONNECTED, most_inputs=2):
    __slots__ = ()
    num_output_channels = Setting(0)
    kernel = Setting(Weights(), replaces=1)
    bias = Setting(Weights())


class IActivationLayer(ILayer, kind=LayerType.ACTIVATION):
    __slots__ = ()
    type = Setting(ActivationType.RELU)
    alpha = Setting(0.0)
    beta = Setting(0.0)


class IElementWiseLayer(ILayer, kind=LayerType.ELEMENTWISE):
    __slots__ = ()
    op = Setting(ElementWiseOperation.SUM)


class IUnaryLayer(ILayer, kind=LayerType.UNARY):
    __slots__ = ()
    op = Setting(UnaryOperation.EXP)


class IConstantLayer(ILayer, kind=LayerType.CONSTANT):
    __slots__ = ()
    shape = Setting(Dims())
    weights = Setting(Weights())


class IMatrixMultiplyLayer(ILayer, kind=LayerType.MATRIX_MULTIPLY):
    __slots__ = ()
    op0 = Setting(MatrixOperation.NONE)
    op1 = Setting(MatrixOperation.NONE)


class IShuffleLayer(ILayer, kind=LayerType.SHUFFLE, most_inputs=2):
    __slots__ = ()
    first_transpose = Setting(Permutation(range(Dims.MAX_DIMS)))
    reshape_dims = Setting(None, replaces=1, convert=Dims)
    second_transpose = Setting(Permutation(range(Dims.MAX_DIMS)))
    zero_is_placeholder = Setting(True)


class IConcatenationLayer(ILayer, kind=LayerType.CONCATENATION):
    __slots__ = ()
    axis = Setting(0)


class ISoftMaxLayer(ILayer, kind=LayerType.SOFTMAX):
    __slots__ = ()
    axes = Setting(1)


class IScaleLayer(ILayer, kind=LayerType.SCALE):
    __slots__ = ()
    mode = Setting(ScaleMode.UNIFORM)
    shift = Setting(Weights())
    scale = Setting(Weights())
    power = Setting(Weights())
    channel_axis = Setting(1)


class ISliceLayer(ILayer, kind=LayerType.SLICE, most_inputs=6):
    __slots__ = ()
    start = Setting(Dims(), replaces=1)
    shape = Setting(Dims(), replaces=2)
    stride = Setting(Dims(), replaces=3)
    mode = Setting(SampleMode.STRICT_BOUNDS)
    axes = Setting(Dims(), replaces=5)


class IReduceLayer(ILayer, kind=LayerType.REDUCE):
    __slots__ = ()
    op = Setting(ReduceOperation.SUM)
    axes = Setting(0)
    keep_dims = Setting(True)


class ITopKLayer(ILayer, kind=LayerType.TOPK, most_inputs=2):
    __slots__ = ()
    op = Setting(TopKOperation.MAX)
    k = Setting(1, replaces=1)
    axes = Setting(0)
    indices_type = Setting(DataType.INT32)


class IResizeLayer(ILayer, kind=LayerType.RESIZE, most_inputs=2):
    __slots__ = ()
    shape = Setting(Dims(), replaces=1, rival="scales")
    scales = Setting([], replaces=1, convert=lambda scales: [float(scale) for scale in scales], rival="shape")
    resize_mode = Setting(InterpolationMode.NEAREST)
    coordinate_transformation = Setting(ResizeCoordinateTransformation.ASYMMETRIC)
    nearest_rounding = Setting(ResizeRoundMode.FLOOR)
    selector_for_single_pixel = Setting(ResizeSelector.FORMULA)
    exclude_outside = Setting(False)
    cubic_coeff = Setting(-0.75)

    @property
    def align_corners(self) -> bool:
        return self.coordinate_transformation is ResizeCoordinateTransformation.ALIGN_CORNERS

    @align_corners.setter
    def align_corners(self, align: bool) -> None:
        choices = ResizeCoordinateTransformation
        self.coordinate_transformation = choices.ALIGN_CORNERS if align else choices.ASYMMETRIC


class IGatherLayer(ILayer, kind=LayerType.GATHER):
    __slots__ = ()
    axis = Setting(0)
    mode = Setting(GatherMode.DEFAULT)
    num_elementwise_dims = Setting(0)


class IIdentityLayer(ILayer, kind=LayerType.IDENTITY):
    __slots__ = ()


class ICastLayer(ILayer, kind=LayerType.CAST):
    __slots__ = ()
    to_type = Setting(DataType.FLOAT)


class IShapeLayer(ILayer, kind=LayerType.SHAPE):
    __slots__ = ()


class ISelectLayer(ILayer, kind=LayerType.SELECT):
    __slots__ = ()


class IParametricReLULayer(ILayer, kind=LayerType.PARAMETRIC_RELU):
    __slots__ = ()


class IPaddingLayer(ILayer, kind=LayerType.PADDING):
    __slots__ = ()
    pre_padding_nd = Setting(Dims())
    post_padding_nd = Setting(Dims())
    pre_padding = alias("pre_padding_nd")
    post_padding = alias("post_padding_nd")


class ILRNLayer(ILayer, kind=LayerType.LRN):
    __slots__ = ()
    window_size = Setting(1)
    alpha = Setting(0.0)
    beta = Setting(0.0)
    k = Setting(0.0)


class IRaggedSoftMaxLayer(ILayer, kind=LayerType.RAGGED_SOFTMAX):
    __slots__ = ()


class IFillLayer(ILayer, kind=LayerType.FILL, most_inputs=3):
    __slots__ = ()
    shape = Setting(Dims(), replaces=0)
    operation = Setting(FillOperation.LINSPACE)
    alpha = Setting(0.0, replaces=1, convert=lambda number: np.asarray(number).item())
    beta = Setting(1.0, replaces=2, convert=lambda number: np.asarray(number).item())
    to_type = Setting(None, convert=DataType)

    def is_alpha_beta_int64(self) -> bool:
        return self.to_type is DataType.INT64 and isinstance(self.alpha, int)


class IQuantizeLayer(ILayer, kind=LayerType.QUANTIZE, most_inputs=3):
    __slots__ = ()
    axis = Setting(-1)
    to_type = Setting(DataType.INT8)


class IDequantizeLayer(ILayer, kind=LayerType.DEQUANTIZE, most_inputs=3):
    __slots__ = ()
    axis = Setting(-1)
    to_type = Setting(DataType.FLOAT)


class IDynamicQuantizeLayer(ILayer, kind=LayerType.DYNAMIC_QUANTIZE, most_inputs=2):
    __slots__ = ()
    axis = Setting(-1)
    block_size = Setting(16)
    to_type = Setting(DataType.FP4)
    scale_type = Setting(DataType.FP8)


class IScatterLayer(ILayer, kind=LayerType.SCATTER):
    __slots__ = ()
    axis = Setting(0)
    mode = Setting(ScatterMode.ELEMENT)


class IEinsumLayer(ILayer, kind=LayerType.EINSUM):
    __slots__ = ()
    equation = Setting("")


class IAssertionLayer(ILayer, kind=LayerType.ASSERTION):
    __slots__ = ()
    message = Setting("")


class INMSLayer(ILayer, kind=LayerType.NMS, most_inputs=5):
    __slots__ = ()
    bounding_box_format = Setting(BoundingBoxFormat.CORNER_PAIRS)
    topk_box_limit = Setting(5000)
    indices_type = Setting(DataType.INT32)


class IGridSampleLayer(ILayer, kind=LayerType.GRID_SAMPLE):
    __slots__ = ()
    interpolation_mode = Setting(InterpolationMode.LINEAR)
    align_corners = Setting(False)
    sample_mode = Setting(SampleMode.FILL)


class IOneHotLayer(ILayer, kind=LayerType.ONE_HOT):
    __slots__ = ()
    axis = Setting(-1)


class INonZeroLayer(ILayer, kind=LayerType.NON_ZERO):
    __slots__ = ()
    indices_type = Setting(DataType.INT32)


class INormalizationLayer(ILayer, kind=LayerType.NORMALIZATION):
    __slots__ = ()
    epsilon = Setting(1e-5)
    axes = Setting(0)
    num_groups = Setting(1)
    compute_precision = Setting(DataType.FLOAT)


class IReverseSequenceLayer(ILayer, kind=LayerType.REVERSE_SEQUENCE):
    __slots__ = ()
    batch_axis = Setting(1)
    sequence_axis = Setting(0)


class ISqueezeLayer(ILayer, kind=LayerType.SQUEEZE):
    __slots__ = ()


class IUnsqueezeLayer(ILayer, kind=LayerType.UNSQUEEZE):
    __slots__ = ()


class ICumulativeLayer(ILayer, kind=LayerType.CUMULATIVE):
    __slots__ = ()
    op = Setting(CumulativeOperation.SUM)
    exclusive = Setting(False)
    reverse = Setting(False)


_PLUGIN = property(lambda view: view._layer.settings.get("plugin"))


class IPluginV2Layer(ILayer, kind=LayerType.PLUGIN_V2):
    __slots__ = ()
    plugin = _PLUGIN


class IPluginV3Layer(ILayer, kind=LayerType.PLUGIN_V3):
    __slots__ = ()
    plugin = _PLUGIN
