"""onnxruntime's attention with caches, positions and packed tokens: against it, or where it needs a GPU, NumPy."""

import functools

import numpy as np
import pytest

import stoker
from tests.support import single_nodes
from tests.support.onnx_models import ONNXRUNTIME, assert_matches, assert_same, build, floats, reference
from tests.support.single_nodes import assert_close, fed, single_node, standard

check = functools.partial(single_nodes.check, domain="com.microsoft")
run = functools.partial(single_nodes.run, domain="com.microsoft")
contrib = functools.partial(standard, domain="com.microsoft")

ANGLES = np.arange(12, dtype=np.float32)[:, None] * np.float32(10000 ** (-np.arange(8) / 8))
TABLES = np.cos(ANGLES), np.sin(ANGLES)


@pytest.mark.parametrize("interleaved", [0, 1])
def test_rotary_embedding(interleaved):
    positions = fed(np.int64([[0, 1, 2], [7, 8, 4]]), 0, 1)
    check("RotaryEmbedding", fed(floats(2, 3, 32), 0, 1), positions, *TABLES, interleaved=interleaved)
    heads = fed(floats(2, 2, 3, 24), 0, 2)
    check(
        "RotaryEmbedding",
        heads,
        fed(np.int64([4])),
        *TABLES,
        num_heads=2,
        rotary_embedding_dim=16,
        interleaved=interleaved,
    )


def grouped(lengths, count, past, *extras, packed=False, **attributes):
    """Four heads of queries and two of keys. `lengths` includes the `count` new tokens."""
    batch = len(lengths)
    q, k, v = (floats(batch, count, width, seed=seed) for seed, width in enumerate((64, 32, 32)))
    tokens = [fed(np.concatenate([q, k, v], 2), 0, 1), None, None] if packed else [fed(x, 0, 1) for x in (q, k, v)]
    cache = [fed(floats(batch, 2, past, 16, seed=seed), 0, 2) for seed in (3, 4)]
    operands = *tokens, *cache, fed(np.int32(lengths) - 1, 0), fed(np.int32(max(lengths))), *extras
    heads = {"num_heads": 4, "kv_num_heads": 2}
    return single_node("GroupQueryAttention", *operands, domain="com.microsoft", outputs=3, **heads, **attributes)


@pytest.mark.parametrize(
    ("extras", "attributes"),
    [
        ((), {}),
        (TABLES, {"do_rotary": 1, "packed": True, "scale": 0.4}),
        (TABLES, {"do_rotary": 1, "rotary_interleaved": 1, "local_window_size": 3, "softcap": 2.0}),
        ((), {"smooth_softmax": 1}),
        ((None, None, None, None, floats(4)), {}),
    ],
    ids=["plain", "rotary", "window", "smooth", "sinks"],
)
def test_grouped_query_attention(extras, attributes):
    """A prompt, a step of ragged sequences, a step in a cache with room, and a later prompt."""
    calls = ([5, 5], 5, 0), ([6, 3], 1, 5), ([4], 1, 9), ([7], 3, 4)
    models, feeds = zip(*(grouped(*call, *extras, **attributes) for call in calls), strict=True)
    if "local_window_size" in attributes and ONNXRUNTIME < (1, 24):
        attributes = {**attributes, "local_window_size": 2}  # It did not count the token itself.
    engine, expected = build(models[0]), reference(grouped(*calls[0], *extras, **attributes)[0])
    for feed in feeds:
        assert_same(engine.run(feed), expected(feed))


def test_grouped_query_attention_with_positions_and_a_bias():
    extras = *TABLES, fed(np.int64([[9], [2]])), fed(floats(2, 1, 1, 6))
    model, feed = grouped([6, 6], 1, 5, *extras, do_rotary=1)
    assert_matches(model, feed)


def test_lengths_beyond_the_cache_fail_the_run():
    model, feed = grouped([9], 1, 5)
    with pytest.raises(stoker.StokerError, match="seqlens_k does not fit"):
        build(model).run(feed)


def test_attention_with_rotary_embedding_and_a_mask_for_the_longest_sequence():
    x, w, mask = floats(2, 5, 8), floats(8, 96) / 3, np.int32(floats(2, 1, 7, 7) > -1)
    q, k, v = np.split(x @ w, 3, -1)
    q, k = (contrib("RotaryEmbedding", part, np.int64([0]), *TABLES) for part in (q, k))
    expected = contrib("MultiHeadAttention", q, k, v, None, mask[:, 0, :5, :5].copy(), num_heads=2)
    assert_close(run("Attention", fed(x, 0, 1), w, None, fed(mask), num_heads=2, do_rotary=1), [expected], 1e-4)


def test_attention_in_a_cache_with_room():
    x, w, bias, cache = floats(2, 1, 8), floats(8, 24) / 3, floats(24), floats(2, 2, 2, 7, 4)
    model, feed = single_node(
        "Attention", fed(x), w, bias, None, cache[..., :3, :], domain="com.microsoft", num_heads=2, outputs=2
    )
    y, present = reference(model)(feed).values()
    operands = fed(x), w, bias, None, fed(cache), None, fed(np.int32(3))
    actual = run("Attention", *operands, num_heads=2, past_present_share_buffer=1, outputs=2)
    assert_close(actual, [y, np.concatenate([present, cache[..., 4:, :]], 3)])


def test_a_step_of_beam_search():
    tokens = [fed(floats(4, 1, 8, seed=seed)) for seed in range(3)]
    cache = [fed(floats(4, 2, 6, 4, seed=seed)) for seed in range(2)]
    beams = fed(np.int32([3])), np.int32([2]), fed(np.int32(floats(2, 2, 6) > 0))
    operands = *tokens, fed(np.ones((4, 4), np.int32)), None, *cache, *beams, floats(24)
    model, feed = single_node(
        "DecoderMaskedMultiHeadAttention",
        *operands,
        domain="com.microsoft",
        num_heads=2,
        past_present_share_buffer=1,
        outputs=3,
    )
    actual, expected = build(model).run(feed), reference(model)(feed)
    assert_close([actual["y0"], actual["y1"][:, :, :4]], [expected["y0"], expected["y1"][:, :, :4]])


def test_a_step_of_beam_search_with_its_projection():
    x, w, bias, cache = floats(4, 1, 8), floats(8, 24) / 3, floats(24), floats(2, 4, 2, 6, 4)
    beams = np.int32([3]), np.int32([2]), np.int32(floats(2, 2, 6) > 0)
    shared = {"num_heads": 2, "past_present_share_buffer": 1}
    operands = *np.split(x @ w, 3, -1), None, None, *cache, *beams, bias
    expected = contrib("DecoderMaskedMultiHeadAttention", *operands, outputs=3, **shared)
    actual = run("DecoderMaskedSelfAttention", fed(x), w, bias, None, fed(cache), None, *map(fed, beams), **shared)
    assert_close(actual, [expected])


def test_the_scores_of_cross_attention():
    key, value = (fed(floats(2, 2, 3, 4, seed=seed), 0, 2) for seed in (1, 2))
    query = floats(2, 5, 8)
    scores = run("MultiHeadAttention", fed(query), key, value, num_heads=2, outputs=["y", "", "", "qk"])[1]
    assert_close([scores], [np.einsum("bqhd,bhkd->bhqk", query.reshape(2, 5, 2, 4), key.array) / 2])


@pytest.mark.parametrize("both_ways", [False, True])
def test_relative_position_bias(both_ways):
    table = floats(3, 16)
    ahead = np.arange(40) - np.arange(40)[:, None]
    buckets = 8 if both_ways else 16
    distance, exact = np.abs(ahead) if both_ways else np.maximum(-ahead, 0), buckets // 2
    far = exact + np.int64(np.log(np.maximum(distance, 1) / exact) / np.log(30 / exact) * exact)
    bucket = np.where(distance < exact, distance, np.minimum(far, buckets - 1)) + (ahead > 0) * buckets * both_ways
    lengths = fed(np.int64([40])), fed(np.int64([40]))
    actual = run("RelativePositionBias", table.reshape(16, 3), *lengths, max_distance=30, is_bidirectional=both_ways)
    assert_close(actual, [table[None, :, bucket]])


def test_gated_relative_position_bias():
    q, q_bias, position, w, bias = floats(2, 5, 8), floats(8), floats(1, 2, 5, 5), floats(4, 6), floats(6)
    factor = floats(1, 2, 1, 1)
    logits = (q + q_bias).reshape(2, 5, 2, 4).transpose(0, 2, 1, 3) @ w + bias
    update, reset = np.split(1 / (1 + np.exp(-logits.reshape(2, 2, 5, 2, 3).sum(-1))), 2, -1)
    actual = run("GatedRelativePositionBias", fed(q), q_bias, position, w, bias, factor, num_heads=2)
    assert_close(actual, [(update * (reset * factor - 1) + 2) * position])


def test_gemma_rotary_embedding():
    angles, (q, q_turned, k, k_turned) = floats(2, 3, 4), floats(4, 2, 5, 3, 4)
    cosines, sines = np.cos(angles)[:, None], np.sin(angles)[:, None]
    actual = run("GemmaRotaryEmbedding", fed(angles), fed(q), q_turned, k, k_turned, outputs=2)
    assert_close(actual, [q * cosines + q_turned * sines, k * cosines + k_turned * sines])


def test_packed_tokens():
    x, w, bias, lengths = floats(3, 4, 8), floats(8, 24) / 3, floats(24), np.int32([1, 2, 4])
    is_real = np.arange(4) < lengths[:, None]
    offsets, ends = np.int32([[0, 4, 5, 8], [9, 10, 11, 1], [2, 3, 6, 7]]), np.int32([0, 1, 3, 7])
    assert_close(
        run("RemovePadding", fed(x, 0, 1), fed(lengths, 0), outputs=4), [x[is_real], offsets, ends, np.int32([4])]
    )
    layout = fed(offsets, 0, 1), fed(ends, 0)
    assert_close(run("RestorePadding", fed(x[is_real], 0), layout[0]), [x * is_real[..., None]])
    expected = [contrib("Attention", x, w, bias, lengths, num_heads=2)[is_real]]
    assert_close(run("PackedAttention", fed(x[is_real], 0), w, bias, *layout, num_heads=2), expected)
    stacked = (x[is_real] @ w).reshape(7, 3, 2, 4).transpose(0, 2, 1, 3)
    assert_close(run("PackedMultiHeadAttention", fed(stacked, 0), None, None, bias, *layout, num_heads=2), expected)
