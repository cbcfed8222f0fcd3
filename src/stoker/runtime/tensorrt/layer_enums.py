"""TensorRT's enumerations that describe layers, with the numbers of release 10."""

from .enumeration import Enumeration


class LayerType(Enumeration):
    CONVOLUTION = 0
    CAST = 1
    ACTIVATION = 2
    POOLING = 3
    LRN = 4
    SCALE = 5
    SOFTMAX = 6
    DECONVOLUTION = 7
    CONCATENATION = 8
    ELEMENTWISE = 9
    PLUGIN = 10
    UNARY = 11
    PADDING = 12
    SHUFFLE = 13
    REDUCE = 14
    TOPK = 15
    GATHER = 16
    MATRIX_MULTIPLY = 17
    RAGGED_SOFTMAX = 18
    CONSTANT = 19
    IDENTITY = 20
    PLUGIN_V2 = 21
    SLICE = 22
    SHAPE = 23
    PARAMETRIC_RELU = 24
    RESIZE = 25
    TRIP_LIMIT = 26
    RECURRENCE = 27
    ITERATOR = 28
    LOOP_OUTPUT = 29
    SELECT = 30
    FILL = 31
    QUANTIZE = 32
    DEQUANTIZE = 33
    CONDITION = 34
    CONDITIONAL_INPUT = 35
    CONDITIONAL_OUTPUT = 36
    SCATTER = 37
    EINSUM = 38
    ASSERTION = 39
    ONE_HOT = 40
    NON_ZERO = 41
    GRID_SAMPLE = 42
    NMS = 43
    REVERSE_SEQUENCE = 44
    NORMALIZATION = 45
    PLUGIN_V3 = 46
    SQUEEZE = 47
    UNSQUEEZE = 48
    CUMULATIVE = 49
    DYNAMIC_QUANTIZE = 50
    ATTENTION_INPUT = 51
    ATTENTION_OUTPUT = 52
    ROTARY_EMBEDDING = 53
    KV_CACHE_UPDATE = 54
    MOE = 55
    DIST_COLLECTIVE = 56
    # Members of releases 7 and 8 alone, on numbers that release 10 leaves unused.
    FULLY_CONNECTED = 100
    RNN_V2 = 101
    RNN = 102


class ActivationType(Enumeration):
    RELU = 0
    SIGMOID = 1
    TANH = 2
    LEAKY_RELU = 3
    ELU = 4
    SELU = 5
    SOFTSIGN = 6
    SOFTPLUS = 7
    CLIP = 8
    HARD_SIGMOID = 9
    SCALED_TANH = 10
    THRESHOLDED_RELU = 11
    GELU_ERF = 12
    GELU_TANH = 13


class ElementWiseOperation(Enumeration):
    SUM = 0
    PROD = 1
    MAX = 2
    MIN = 3
    SUB = 4
    DIV = 5
    POW = 6
    FLOOR_DIV = 7
    AND = 8
    OR = 9
    XOR = 10
    EQUAL = 11
    GREATER = 12
    LESS = 13


class UnaryOperation(Enumeration):
    EXP = 0
    LOG = 1
    SQRT = 2
    RECIP = 3
    ABS = 4
    NEG = 5
    SIN = 6
    COS = 7
    TAN = 8
    SINH = 9
    COSH = 10
    ASIN = 11
    ACOS = 12
    ATAN = 13
    ASINH = 14
    ACOSH = 15
    ATANH = 16
    CEIL = 17
    FLOOR = 18
    ERF = 19
    NOT = 20
    SIGN = 21
    ROUND = 22
    ISINF = 23
    ISNAN = 24


class ReduceOperation(Enumeration):
    SUM = 0
    PROD = 1
    MAX = 2
    MIN = 3
    AVG = 4
    NONE = 5


class TopKOperation(Enumeration):
    MAX = 0
    MIN = 1


class MatrixOperation(Enumeration):
    NONE = 0
    TRANSPOSE = 1
    VECTOR = 2


class PoolingType(Enumeration):
    MAX = 0
    AVERAGE = 1
    MAX_AVERAGE_BLEND = 2


class ScaleMode(Enumeration):
    UNIFORM = 0
    CHANNEL = 1
    ELEMENTWISE = 2


class PaddingMode(Enumeration):
    EXPLICIT_ROUND_DOWN = 0
    EXPLICIT_ROUND_UP = 1
    SAME_UPPER = 2
    SAME_LOWER = 3
    # Members of releases 7 and 8 alone, on numbers that release 10 leaves unused.
    CAFFE_ROUND_DOWN = 4
    CAFFE_ROUND_UP = 5


class InterpolationMode(Enumeration):
    NEAREST = 0
    LINEAR = 1
    CUBIC = 2


class SampleMode(Enumeration):
    STRICT_BOUNDS = 0
    WRAP = 1
    CLAMP = 2
    FILL = 3
    REFLECT = 4
    DEFAULT = STRICT_BOUNDS


class ResizeCoordinateTransformation(Enumeration):
    ALIGN_CORNERS = 0
    ASYMMETRIC = 1
    HALF_PIXEL = 2


class ResizeSelector(Enumeration):
    FORMULA = 0
    UPPER = 1


class ResizeRoundMode(Enumeration):
    HALF_UP = 0
    HALF_DOWN = 1
    FLOOR = 2
    CEIL = 3


class GatherMode(Enumeration):
    DEFAULT = 0
    ELEMENT = 1
    ND = 2


class ScatterMode(Enumeration):
    ELEMENT = 0
    ND = 1


class BoundingBoxFormat(Enumeration):
    CORNER_PAIRS = 0
    CENTER_SIZES = 1


class FillOperation(Enumeration):
    LINSPACE = 0
    RANDOM_UNIFORM = 1
    RANDOM_NORMAL = 2


class LoopOutput(Enumeration):
    LAST_VALUE = 0
    CONCATENATE = 1
    REVERSE = 2


class TripLimit(Enumeration):
    COUNT = 0
    WHILE = 1


class CumulativeOperation(Enumeration):
    SUM = 0


ResizeMode = InterpolationMode
SliceMode = SampleMode


class RNNOperation(Enumeration):
    RELU = 0
    TANH = 1
    LSTM = 2
    GRU = 3


class RNNDirection(Enumeration):
    UNIDIRECTION = 0
    BIDIRECTION = 1


class RNNInputMode(Enumeration):
    LINEAR = 0
    SKIP = 1


class RNNGateType(Enumeration):
    INPUT = 0
    OUTPUT = 1
    FORGET = 2
    UPDATE = 3
    RESET = 4
    CELL = 5
    HIDDEN = 6


class KVCacheMode(Enumeration):
    LINEAR = 0


class AttentionNormalizationOp(Enumeration):
    NONE = 0
    SOFTMAX = 1
