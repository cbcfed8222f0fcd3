"""Files as exporters write them, and as they arrive broken."""

import gc
import os
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import stoker
from stoker.onnx.reading import read_model
from stoker.onnx.trial import trial_import
from tests.support.onnx_models import assert_matches, assert_same, build, floats, parse, reference

FEED = {"x": floats(2, 3)}


def dense():
    return parse("(float[N, 3] x) => (float[N, 4] y) { h = MatMul(x, w) y = Relu(h) }", w=floats(3, 4))


@pytest.fixture
def external(tmp_path):
    path = tmp_path / "model" / "model.onnx"
    path.parent.mkdir()
    onnx.save(dense(), path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    return path


def relocate(path, location):
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location
    path.write_bytes(model.SerializeToString())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"<html>Not found</html>", "not an ONNX model"),
        (dense().SerializeToString()[:60], "cut short"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_broken_file_is_named(tmp_path, content, message):
    (tmp_path / "broken.onnx").write_bytes(content)
    with pytest.raises(stoker.ModelError, match=f"(?s)broken.onnx.*{message}"):
        read_model(tmp_path / "broken.onnx")


@pytest.mark.parametrize(
    ("source", "message"),
    [("absent.onnx", "absent.onnx"), (".", "is a folder"), (3, "not int"), ("hf://owner", "OWNER/REPO/PATH")],
)
def test_what_is_no_model_is_refused(source, message):
    with pytest.raises(stoker.ModelError, match=message):
        read_model(source)


def test_external_weights_are_read(external):
    assert_same(build(external).run(FEED), reference(dense())(FEED))


@pytest.mark.parametrize(
    ("place", "meant"),
    [
        ("owner/repo", ("model", None)),
        ("models/owner/repo@v1", ("model", "v1")),
        ("owner/repo@refs/pr/3", ("model", "refs/pr/3")),
        ("owner/repo@my%2Fbranch", ("model", "my/branch")),
        ("spaces/owner/repo", ("space", None)),
    ],
)
def test_an_address_fetches_the_weights_too_and_follows_the_links_of_the_cache(
    external, tmp_path, monkeypatch, place, meant
):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "main"
    shutil.move(external.parent, blobs)

    def download(repository, name, repo_type, revision):
        assert (repository, name[:5], repo_type, revision) == ("owner/repo", "onnx/", *meant)
        link = snapshot / name
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(f"../../../blobs/{link.name}")
        return str(link)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert_same(build(f"hf://{place}/onnx/model.onnx").run(FEED), reference(dense())(FEED))


@pytest.mark.parametrize("way", ["parent", "absolute", "link"])
def test_external_data_cannot_leave_the_folder(external, tmp_path, way):
    outside = shutil.move(external.parent / "weights.bin", tmp_path / "weights.bin")
    (external.parent / "link.bin").symlink_to(outside)
    relocate(external, {"parent": "../weights.bin", "absolute": str(outside), "link": "link.bin"}[way])
    with pytest.raises(stoker.ModelError, match="outside the model's folder"):
        read_model(external)


def test_external_data_that_is_short_missing_or_without_a_folder_is_named(external):
    with pytest.raises(stoker.ModelError, match="Pass the model's path"):
        build(external.read_bytes())
    (external.parent / "weights.bin").write_bytes(b"short")
    with pytest.raises(stoker.ModelError, match="the data of 'w'"):
        build(external)
    (external.parent / "weights.bin").unlink()
    with pytest.raises(stoker.ModelError, match=r"'weights\.bin', which is missing"):
        build(external)


def test_careless_files_build_with_warnings(caplog):
    model = dense()
    graph = model.graph
    graph.input.append(onnx.helper.make_tensor_value_info("w", onnx.TensorProto.FLOAT, [3, 4]))
    graph.input[0].type.tensor_type.shape.dim[0].dim_value = -1
    graph.output[0].type.tensor_type.shape.dim[1].dim_value = 9
    graph.node.reverse()
    model.opset_import.extend([onnx.helper.make_opsetid("ai.onnx", 17), onnx.helper.make_opsetid("never.used", 3)])
    model.ir_version = 99
    engine = build(model)
    assert [tensor.name for tensor in engine.inputs] == ["x"]
    assert_same(engine.run(FEED), reference(dense())(FEED))
    for warning in (
        "IR version is 99",
        "also listed as inputs",
        "output 'y' is declared",
        "more than once",
        "'never.used'",
        "negative",
    ):
        assert warning in caplog.text


def test_names_may_hold_any_character():
    model = parse('(float[N] "a/b:0") => (float[N] "c {d}:0") { "c {d}:0" = Neg("a/b:0") }')
    assert_matches(model, {"a/b:0": floats(3)})


def test_a_sparse_initializer_is_a_constant():
    model = parse("(float[2, 3] x) => (float[2, 3] y) { y = Add(x, w) }")
    values, indices = onnx.numpy_helper.from_array(floats(2), "w"), onnx.numpy_helper.from_array(np.array([1, 5]))
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, indices, [2, 3]))
    assert_matches(model, FEED)


def test_dimensions_of_one_name_may_differ_until_the_graph_needs_them_equal():
    model = parse(
        """(float[N, T] a, float[N, T] b, float[S, S] c) => (float[N, T] y, float[S, S] z) {
            y = Concat<axis = 1>(a, b)
            z = Transpose(c)
        }"""
    )
    engine = assert_matches(model, {"a": floats(2, 3), "b": floats(2, 5), "c": floats(4, 1)})
    with pytest.raises(stoker.InputError, match="'N'"):
        engine.run({"a": floats(2, 3), "b": floats(3, 3), "c": floats(4, 1)})


@pytest.mark.parametrize("last", ["Neg(s)", "MatMul(s, w)", "Concat<axis = 1>(s, b)"])
def test_dimensions_of_one_name_broadcast(last):
    model = parse(f"(float[N, C] a, float[N, C] b) => (float[] y) {{ s = Sub(a, b) y = {last} }}", w=floats(3, 2))
    shapes = [((2, 3), (2, 3)), ((1, 3), (4, 3)), ((1, 1), (4, 3)), ((4, 3), (4, 1))]
    engine = assert_matches(model, *({"a": floats(*a), "b": floats(*b, seed=1)} for a, b in shapes))
    with pytest.raises(stoker.InputError, match="Sub_s"):
        engine.run({"a": floats(2, 3), "b": floats(3, 3)})


@pytest.mark.parametrize("is_one_file", [True, False])
def test_external_data_is_mapped_once_and_leaves_no_file_open(tmp_path, is_one_file):
    weights = {f"w{at}": floats(1 << 14, seed=at) for at in range(20)}
    model = parse(f"(float[16384] x) => (float[16384] y) {{ y = Sum(x, {', '.join(weights)}) }}", **weights)
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, all_tensors_to_one_file=is_one_file)
    source = read_model(tmp_path / "m.onnx")
    arrays = {name: value.const_value.numpy() for name, value in source.graph.initializers.items()}
    assert_same(arrays, weights, 0)
    assert not any(str(tmp_path) in os.path.realpath(link) for link in Path("/proc/self/fd").iterdir())
    assert Path("/proc/self/maps").read_text().count(str(tmp_path)) == (1 if is_one_file else 20)
    del source, arrays
    gc.collect()
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()


def test_unnamed_axes_broadcast_at_run_time():
    model = parse("(float[?, ?] a, float[?, ?] b) => (float[?, ?] y) { y = Sub(a, b) }")
    shapes = [((2, 3), (2, 3)), ((1, 3), (4, 1)), ((0, 1), (1, 5))]
    assert_matches(model, *({"a": floats(*a), "b": floats(*b, seed=1)} for a, b in shapes))


def test_an_input_without_a_rank_needs_a_shape():
    model = parse("(float[] x) => (float[] y) { y = Neg(x) }")
    with pytest.raises(stoker.UnsupportedError, match="--shape x="):
        build(model)
    assert_matches(model, FEED, shapes={"x": (2, 3)})


def test_strings_are_refused_by_name():
    with pytest.raises(stoker.UnsupportedError, match=r"(?s)input 'x'.*strings.*'StringNormalizer' works on text"):
        build(parse("(string[N] x) => (string[N] y) { y = StringNormalizer(x) }"))


def test_a_trial_import_knows_types_and_constants():
    model = read_model(parse("(float[N, 3] x) => (int64[2] s) { t = Transpose(x) s = Shape(t) }"))
    free, fixed = trial_import(model), trial_import(model, {"x": (5, 3)})
    assert (free["t"].shape, free["s"].constant) == ((3, None), None)
    assert (fixed["t"].shape, fixed["s"].constant.tolist()) == ((3, 5), [3, 5])


def test_an_input_keeps_its_type_when_it_is_also_an_output():
    assert_matches(parse("(float[N, 3] x) => (float[] x) {}"), FEED)
