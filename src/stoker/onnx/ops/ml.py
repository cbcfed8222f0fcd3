"""The operators of `ai.onnx.ml` that are plain arithmetic on tensors, as scikit-learn's converter writes."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from stoker.errors import ModelError, UnsupportedError
from stoker.ir import functions, shaping, sizes
from stoker.ir.dtypes import FLOAT32, FLOATS, INT64, Array
from stoker.ir.graph import Value
from stoker.ir.trace import constant
from stoker.onnx.ops.numerics import reduce_away, widen
from stoker.onnx.registry import onnx_op

_ml_op = functools.partial(onnx_op, domain="ai.onnx.ml")


def _features(x: Value) -> Value:
    return shaping.with_rank(functions.cast(x, FLOAT32), 2)


def _found(x: Value, keys: Value) -> Value:
    """With a new last axis, whether each element is each key."""
    x = shaping.unsqueeze(x, -1)
    return functions.equal(x, keys) | (functions.is_nan(x) & functions.is_nan(keys))


@_ml_op("ArrayFeatureExtractor")
def array_feature_extractor(x: Value, indices: Value) -> Value:
    return shaping.with_rank(shaping.take(x, shaping.reshape(functions.cast(indices, INT64), (indices.count,)), -1), 2)


@_ml_op("Scaler")
def scaler(x: Value, *, offset: Sequence[float] = (0.0,), scale: Sequence[float] = (1.0,)) -> Value:
    # The features lie along the second axis, or the only one.
    shift, factor = (shaping.unsqueeze(constant(part, FLOAT32), *range(1, x.rank - 1)) for part in (offset, scale))
    return (functions.cast(x, FLOAT32) - shift) * factor


@_ml_op("Normalizer")
def normalizer(x: Value, *, norm: str) -> Value:
    x = functions.cast(x, FLOAT32)
    if norm not in ("MAX", "L1", "L2"):
        raise ModelError(f"its norm '{norm}' is none of MAX, L1 and L2")
    if norm == "L2":
        total = functions.sqrt(functions.reduce("add", x * x, [-1]))
    else:
        total = (
            functions.reduce("max", x, [-1]) if norm == "MAX" else functions.reduce("add", functions.absolute(x), [-1])
        )
    return x / functions.where(functions.equal(total, 0), 1, total)


@_ml_op("Binarizer")
def binarizer(x: Value, *, threshold: float) -> Value:
    return functions.cast(widen(x) > threshold, x.dtype)


@_ml_op("Imputer")
def imputer(
    x: Value,
    *,
    replaced_value_float: float,
    replaced_value_int64: int,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
) -> Value:
    if x.dtype not in FLOATS:
        return functions.where(functions.equal(x, replaced_value_int64), constant(imputed_value_int64s, x.dtype), x)
    is_missing = functions.is_nan(x) if math.isnan(replaced_value_float) else functions.equal(x, replaced_value_float)
    return functions.where(is_missing, constant(imputed_value_floats, x.dtype), x)


@_ml_op("FeatureVectorizer")
def feature_vectorizer(*parts: Value, inputdimensions: Sequence[int]) -> Value:
    rows = (shaping.reshape(x, (x.shape[0], sizes.product(x.shape[1:]))) for x in map(_features, parts))
    pairs = zip(rows, inputdimensions, strict=True)
    return shaping.concat([shaping.pad(x, (0, 0), (0, width - x.shape[1])) for x, width in pairs], 1)


@_ml_op("OneHotEncoder")
def one_hot_encoder(x: Value, *, cats_int64s: Sequence[int] = (), zeros: bool) -> Value:
    found = _found(functions.cast(x, INT64), constant(cats_int64s, INT64))
    y = functions.cast(found, FLOAT32)
    return y if zeros else functions.ensure(y, functions.reduce("max", found, [-1]), "a category is unknown")


@_ml_op("LabelEncoder", since=2)
def label_encoder(
    x: Value,
    *,
    default_int64: int,
    default_float: float,
    default_string: str,
    default_tensor: Array | None = None,
    keys_int64s: Sequence[int] = (),
    keys_floats: Sequence[float] = (),
    keys_tensor: Array | None = None,
    values_int64s: Sequence[int] = (),
    values_floats: Sequence[float] = (),
    values_tensor: Array | None = None,
) -> Value:
    keys = constant(keys_int64s or keys_floats if keys_tensor is None else keys_tensor, x.dtype)
    if values_tensor is None:
        values_tensor = np.array(values_int64s, INT64) if values_int64s else np.array(values_floats, FLOAT32)
    usual = default_float if values_tensor.dtype in FLOATS else default_int64
    default = np.ravel(usual if default_tensor is None else default_tensor).astype(values_tensor.dtype)
    table = shaping.with_shape(constant(np.concatenate([default, values_tensor])), (keys.count + 1,))
    # Of equal keys the last counts.
    places = functions.where(_found(x, keys), shaping.iota(keys.shape, 0) + 1, 0)
    return shaping.take(table, reduce_away("max", places, -1), 0)


def _linear(x: Value, coefficients: Sequence[float], intercepts: Sequence[float], count: int) -> Value:
    weights = shaping.reshape(constant(coefficients, FLOAT32), (count, len(coefficients) // count))
    y = functions.matmul(_features(x), shaping.swap_last_axes(weights))
    return y + shaping.with_shape(constant(intercepts, FLOAT32), (count,)) if intercepts else y


def _transformed(scores: Value, name: str) -> Value:
    if name not in ("NONE", "LOGISTIC", "SOFTMAX"):
        raise UnsupportedError(f"its post_transform '{name}' is not supported")
    return (
        scores
        if name == "NONE"
        else functions.sigmoid(scores)
        if name == "LOGISTIC"
        else functions.softmax(scores, [1])
    )


@_ml_op("LinearRegressor")
def linear_regressor(
    x: Value, *, coefficients: Sequence[float], intercepts: Sequence[float] = (), post_transform: str, targets: int
) -> Value:
    return _transformed(_linear(x, coefficients, intercepts, targets), post_transform)


@_ml_op("LinearClassifier")
def linear_classifier(
    x: Value,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float],
    post_transform: str,
    multi_class: bool,
    classlabels_ints: Sequence[int] = (),
) -> list[Value]:
    if len(intercepts) == 1:
        raise UnsupportedError("it has one score for two classes, whose meaning ONNX leaves open")
    scores = _linear(x, coefficients, intercepts, len(intercepts))
    best = shaping.squeeze(functions.arg_extreme("max", scores, 1), 1)
    return [shaping.take(constant(classlabels_ints, INT64), best, 0), _transformed(scores, post_transform)]
