"""`stoker generate`, and the made-up inputs with which other commands take a decoder."""

import json

import huggingface_hub
import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import stoker
from stoker.cli.app import main
from stoker.cli.trtexec.command import main as stoker_exec
from stoker.samples import made_up_inputs
from stoker.text.exports import Export
from stoker.text.sampling import Sampling
from tests.support.decoders import POSITIONS, SPELLINGS, WORDS, decoder, expected_logits, on_cpu

tokenizers = pytest.importorskip("tokenizers")

TEMPLATE = "{% for each in messages %}{{ bos_token }} {{ each.content }} {% endfor %}{{ 'w2' * add_generation_prompt }}"


def greedy(ids, count):
    ids = list(ids)
    for _ in range(count):
        ids.append(int(expected_logits(ids)[0, -1].argmax()))
    return ids[-count:]


def write_export(folder, end=WORDS):
    (folder / "onnx").mkdir(exist_ok=True)
    onnx.save(decoder("group_query"), folder / "onnx" / "model.onnx")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(WORDS)}, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE, "bos_token": "w1"}))
    (folder / "config.json").write_text(json.dumps({"eos_token_id": [end], "max_position_embeddings": POSITIONS}))
    return folder


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return stoker.LanguageModel(write_export(tmp_path_factory.mktemp("export")), device="cpu", optimization_level=0)


def test_the_command_applies_the_template_and_stops_at_the_end_token(tmp_path, capsys):
    expected = greedy([1, 7, 9, 2], 8)
    expected = expected[: expected.index(expected[-1]) + 1]
    folder = write_export(tmp_path, expected[-1])
    with pytest.raises(SystemExit, match="0"):
        main(["generate", str(folder), "--prompt", "w7 w9", "--json", "--device", "cpu", "--optimization-level", "0"])
    result = json.loads(capsys.readouterr().out)
    assert (result["tokens"], result["text"]) == (expected, " ".join(f"w{n}" for n in expected[:-1]))
    assert len(expected) > 1 and result["tokens_per_second"] > 0


def test_text_comes_piece_by_piece_until_a_limit(model):
    generation = model.generate("w7 w9", raw=True, max_tokens=5)
    assert (next(generation), len(generation.tokens)) == (f"w{greedy([7, 9], 1)[0]}", 1)
    assert len(list(generation)) == 4
    assert (generation.tokens, generation.stop_reason) == (greedy([7, 9], 5), "max_tokens")
    list(generation := model.generate("w3 " * (POSITIONS - 2), raw=True))
    assert (generation.tokens, generation.stop_reason) == (greedy([3] * (POSITIONS - 2), 3), "context")


def test_a_seed_repeats_the_draws(model):
    texts = ["".join(model.generate("w5", max_tokens=12, temperature=2, seed=seed)) for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]
    assert "".join(model.generate("w5", max_tokens=12, top_k=1)) == "".join(model.generate("w5", max_tokens=12))


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.sampled_from([0.5, 2]), st.sampled_from([None, 3, 99]), st.sampled_from([None, 0.1, 0.8]))
def test_draws_follow_the_distribution(temperature, top_k, top_p):
    logits, random = np.float32([1, -np.inf, 3, 0, 2.5, -2]), np.random.default_rng(0)
    chances = np.exp(logits / temperature) * ((logits[:, None] < logits).sum(1) < (top_k or 6))
    chances *= (chances * (logits[:, None] < logits)).sum(1) < (top_p or 1) * chances.sum()
    counts = np.bincount([Sampling(temperature, top_k, top_p).draw(logits, random) for _ in range(400)], minlength=6)
    assert not counts[chances == 0].any()
    np.testing.assert_allclose(counts / 400, chances / chances.sum(), atol=0.08)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {"raw": True}, "empty"),
        ("w3 " * POSITIONS, {}, "at most 64"),
        ("\udcff", {}, "UTF-8"),
        ("w3", {"top_p": 0}, "top_p"),
        ([3], {}, "a prompt is"),
    ],
)
def test_a_wrong_request_is_refused(model, prompt, options, message):
    with pytest.raises(stoker.StokerError, match=message):
        model.generate(prompt, **options)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("onnx/model.onnx", None, "no ONNX model"),
        ("tokenizer.json", None, "no tokenizer"),
        ("config.json", "{", "JSON"),
    ],
)
def test_a_wrong_folder_is_refused(tmp_path, name, content, message):
    path = write_export(tmp_path) / name
    path.unlink() if content is None else path.write_text(content)
    with pytest.raises(stoker.ModelError, match=message):
        stoker.generate(tmp_path, "w3")


def test_an_export_is_found_on_the_hub_and_a_failing_network_is_not_taken_for_a_missing_file(tmp_path, monkeypatch):
    def download(repository, name, **_):
        assert repository == "owner/name"
        if not (tmp_path / name).exists():
            raise huggingface_hub.errors.LocalEntryNotFoundError("no connection")
        return tmp_path / name

    write_export(tmp_path, end=5)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "is_offline_mode", lambda: True)
    for address in ("hf://owner/name", "hf://owner/name/onnx/model.onnx"):
        assert (Export(address).model, Export(address).end_tokens()) == ("hf://owner/name/onnx/model.onnx", {5})
    monkeypatch.setattr(huggingface_hub, "is_offline_mode", lambda: False)
    with pytest.raises(stoker.ModelError, match="no connection"):
        Export("hf://owner/name")


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_made_up_inputs_are_consistent(spelling):
    engine = on_cpu(spelling)
    inputs = made_up_inputs(engine, {"input_ids": (2, 3), "past_key": (2, 2, 16 if "scatter" in spelling else 5, 8)})
    assert inputs.get("attention_mask", np.empty((2, 8))).shape == (2, 8)
    assert all(np.isfinite(engine.run(each)["logits"]).all() for each in (inputs, made_up_inputs(engine)))


def test_stoker_exec_takes_a_decoder_without_shapes(tmp_path, capsys):
    model = decoder("group_query")
    for cache in model.graph.input[-2:]:
        cache.type.tensor_type.shape.dim[3].dim_param = "kv_cache_dim"  # As onnxruntime-genai writes it.
    onnx.save(model, tmp_path / "model.onnx")
    flags = "--builderOptimizationLevel=0", "--duration=0", "--warmUp=0", "--iterations=1"
    assert not stoker_exec([f"--onnx={tmp_path / 'model.onnx'}", *flags])
    assert "attention_mask with dimensions 1x2 " in capsys.readouterr().out
