"""ONNX's experimental operators and those of `ai.onnx.ml`, against onnxruntime."""

import numpy as np
import pytest

import stoker
from tests.support.onnx_models import assert_matches, build, floats
from tests.support.single_nodes import assert_close, check, fed, run, single_node

IMAGE = fed(floats(2, 3, 5, 6), 0, 2, 3)
ROWS = fed(floats(4, 3) * np.float32([[1], [0], [1], [1]]), 0)
LABELS = fed(np.int64([[7, -1, 3], [3, 3, 0]]), 0)


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("ImageScaler", {"scale": 0.5, "bias": [0.1, 0.2, 0.3]}),
        ("Affine", {"alpha": 2.0, "beta": 0.5}),
        ("Scale", {"scale": 3.0}),
        ("ScaledTanh", {"alpha": 2.0, "beta": 0.5}),
        ("ParametricSoftplus", {"alpha": 2.0, "beta": 0.5}),
        ("ThresholdedRelu", {}),
        ("Crop", {"border": [1, 2, 3, 0]}),
        ("Crop", {"border": [1, 2, 0, 0], "scale": [2, 4]}),
        ("MeanVarianceNormalization", {}),
        ("MeanVarianceNormalization", {"across_channels": 1, "normalize_variance": 0}),
    ],
)
def test_experimental(op, attributes):
    check(op, IMAGE, opset=8, **attributes)


def test_experimental_with_more_inputs():
    check("DynamicSlice", IMAGE, fed(np.int64([1])), np.int64([-1]), np.int64([3]), opset=9)
    actual = run("ConstantFill", fed(np.int64([2, 3])), input_as_shape=1, extra_shape=[4], value=2.0, opset=8)
    assert_close(actual, [np.full((2, 3, 4), 2)])


def ml_node(op, *operands, **attributes):
    model, feed = single_node(op, *operands, domain="ai.onnx.ml", **attributes)
    model.opset_import[0].version = 2
    return model, feed


LINEAR = {"coefficients": floats(6).tolist(), "intercepts": [0.5, -1.0]}


@pytest.mark.parametrize(
    ("op", "operands", "attributes"),
    [
        ("ArrayFeatureExtractor", [np.int64([10, 20, 30]), fed(np.int64([[2], [0]]), 0)], {}),
        ("ArrayFeatureExtractor", [ROWS, np.int64([2, 0])], {}),
        ("Scaler", [LABELS], {"offset": [1.0, 2.0, 3.0], "scale": [0.5, 2.0, 1.0]}),
        *(("Normalizer", [ROWS], {"norm": norm}) for norm in ("MAX", "L1", "L2")),
        ("Binarizer", [ROWS], {"threshold": 0.2}),
        (
            "Imputer",
            [fed(np.float32([[np.nan, 1], [2, np.nan]]))],
            {"imputed_value_floats": [5.0, 6.0], "replaced_value_float": np.nan},
        ),
        ("Imputer", [LABELS], {"imputed_value_int64s": [9], "replaced_value_int64": 3}),
        ("FeatureVectorizer", [ROWS, ROWS], {"inputdimensions": [2, 4]}),
        ("OneHotEncoder", [LABELS], {"cats_int64s": [3, 7, 0]}),
        ("LabelEncoder", [LABELS], {"keys_int64s": [3, 7], "values_floats": [0.5, 2.0], "default_float": 4.0}),
        ("LabelEncoder", [ROWS], {"keys_floats": [0.0], "values_int64s": [5]}),
        ("LinearRegressor", [ROWS], {**LINEAR, "targets": 2}),
        *(
            ("LinearClassifier", [ROWS], {**LINEAR, "classlabels_ints": [4, 9], "post_transform": name, "outputs": 2})
            for name in ("LOGISTIC", "SOFTMAX")
        ),
    ],
)
def test_ml(op, operands, attributes):
    assert_matches(*ml_node(op, *operands, **attributes))


def test_an_unknown_category_fails_the_run():
    model, feed = ml_node("OneHotEncoder", LABELS, cats_int64s=[3, 7], zeros=0)
    with pytest.raises(stoker.StokerError, match="a category is unknown"):
        build(model).run(feed)
