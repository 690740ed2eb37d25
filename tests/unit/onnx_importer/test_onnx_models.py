"""Whole ONNX models, against onnxruntime."""

import os
import pickle

import numpy as np
import pytest
from counting import count_compilations

import gaia
from gaia.cli import main, opt
from gaia.dialects.parsing import print_module

onnx = pytest.importorskip("onnx")

from gaia.onnx import Model, backend  # noqa: E402


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def model_of(text, opset=18, imports="", **weights):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}{imports}]> model {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    return model


def create_session(model):
    return pytest.importorskip("onnxruntime").InferenceSession(model.SerializeToString())


def assert_agrees(model, run, *inputs):
    session = create_session(model)
    expected = session.run(None, {each.name: x for each, x in zip(session.get_inputs(), inputs, strict=True)})
    found = run(*inputs)
    for ours, theirs in zip(found if isinstance(found, tuple) else [found], expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5, strict=True)


def heads():
    text = """(float[batch, length, 8] x) => (float[batch, length, 2, 3] y) {
        leading = Shape <end = 2> (x)
        rest = Constant <value_ints = [2, -1]> ()
        shape = Concat <axis = 0> (leading, rest)
        product = MatMul (x, weight)
        shifted = Add (product, bias)
        split = Reshape (shifted, shape)
        y = Softmax (split)
    }"""
    return model_of(text, weight=normal(8, 6), bias=normal(6))


def test_first_sizes_build_one_program_each(device, monkeypatch):
    built, compile_module = [], gaia.compiler.compile
    model = gaia.compile(heads(), device)
    monkeypatch.setattr(gaia.compiler, "compile", lambda *args: built.append(1) or compile_module(*args))
    for shape in [(2, 5, 8), (1, 3, 8), (2, 5, 8)]:
        assert_agrees(heads(), model, normal(*shape))
    assert len(built) == 2


@pytest.mark.parametrize(("dynamic", "programs"), [(None, 3), (True, 1), ({"x": (0, 1)}, 1), (False, 4)])
def test_symbolic_sizes_share_a_program(dynamic, programs, compiled_device):
    model = gaia.compile(heads(), compiled_device, dynamic=dynamic)
    with count_compilations() as built:
        for shape in [(2, 5, 8), (2, 9, 8), (2, 30, 8), (2, 17, 8)]:
            assert_agrees(heads(), model, normal(*shape))
    assert len(built) == programs


def test_shapes_are_folded_and_weights_are_arguments():
    text = print_module(Model(heads()).module({"batch": 2, "length": 5}))
    assert "i64" not in text.replace("array<i64", "")
    assert "dense" not in text
    assert all(f"tensor<{shape}xf32>" in text.partition("->")[0] for shape in ("2x5x8", "8x6", "6"))


def test_batch_norm_folds_into_the_convolution(device):
    text = """(float[1, 3, 6, 6] x) => (float[1, 4, 6, 6] y) {
        features = Conv <pads = [1, 1, 1, 1]> (x, weight, offset)
        y = BatchNormalization <epsilon = 0.01> (features, gain, bias, mean, variance)
    }"""
    offset, gain, bias, mean, spread = normal(5, 4)
    weights = {"weight": normal(4, 3, 3, 3), "offset": offset, "gain": gain, "bias": bias, "mean": mean}
    model = model_of(text, variance=spread**2, **weights)
    assert_agrees(model, Model(model, device), normal(1, 3, 6, 6))
    assert print_module(Model(model).module()).count("tensorop.binary") == 1
    model.graph.output.append(onnx.helper.make_empty_tensor_value_info("features"))
    assert_agrees(model, Model(model, "interpreter"), normal(1, 3, 6, 6))


def test_input_that_gives_a_shape_is_read_in_every_call(device):
    model = model_of("(float[12] x, int64[2] shape) => (float[a, b] y) { y = Reshape (x, shape) }")
    run, shape = Model(model, device), np.zeros(2, np.int64)
    for shape[:] in [(3, 4), (6, 2), (3, 4)]:
        assert_agrees(model, run, normal(12), shape)


OLD_AND_NEW = [
    (9, "Softmax (x)"),
    (13, "Softmax (x)"),
    (9, "Clip <min = -0.5> (x)"),
    (9, "Pad <pads = [0, 0, 1, 2, 0, 0, -1, 1], value = 2.0> (x)"),
    (9, "Slice <starts = [1, -3], ends = [9, -1], axes = [2, 3]> (x)"),
    (9, "Unsqueeze <axes = [0, 5]> (x)"),
    (9, "ReduceSum <axes = [1], keepdims = 0> (x)"),
    (9, "Elu <alpha = 0.5> (x)"),
    (7, 'Upsample <mode = "linear", scales = [1.0, 1.0, 2.0, 1.5]> (x)'),
    (10, "Resize (x, scales)"),
    (10, 'Resize <mode = "linear"> (x, scales)'),
    (13, "Resize (x, , scales)"),
    (13, 'Resize <mode = "cubic"> (x, , scales)'),
    (11, "AveragePool <kernel_shape = [2, 2], strides = [2, 2], ceil_mode = 1> (x)"),
    (19, "AveragePool <kernel_shape = [2, 2], strides = [2, 2], ceil_mode = 1, count_include_pad = 1> (x)"),
    (11, 'ConvTranspose <group = 3, strides = [2, 3], auto_pad = "SAME_LOWER"> (x, filters)'),
    (18, "GroupNormalization <num_groups = 1> (x, one, one)"),
]


@pytest.mark.parametrize(("opset", "call"), OLD_AND_NEW)
def test_opset_version_selects_semantics(opset, call):
    weights = {"scales": np.array([1, 1, 0.6, 1.7], "f"), "filters": normal(3, 2, 3, 3), "one": normal(1)}
    used = {name: array for name, array in weights.items() if name in call.rpartition("(")[2]}
    model = model_of(f"(float[2, 3, 5, 7] x) => (float[] y) {{ y = {call} }}", opset, **used)
    assert_agrees(model, Model(model, "interpreter"), normal(2, 3, 5, 7))


def test_branches_and_loops_on_data(device):
    text = """(float[2, 3] x, int64 most) => (float[2, 3] y) {
        yes = Constant <value = bool {1}> ()
        y = Loop (most, yes, x) <body = step (int64 i, bool going, float[2, 3] old) => (bool more, float[2, 3] new) {
            total = ReduceSum <keepdims = 0> (old)
            limit = Constant <value_float = 20.0> ()
            more = Less (total, limit)
            new = If (more) <
                then_branch = grow () => (float[2, 3] up) { up = Add (old, weight) },
                else_branch = stop () => (float[2, 3] down) { down = Neg (old) }>
        }>
    }"""
    model = model_of(text, weight=abs(normal(2, 3)))
    run = Model(model, device)
    for most in (0, 2, 50):
        assert_agrees(model, run, normal(2, 3), np.array(most))


@pytest.mark.parametrize(("op", "gates"), [("RNN", 1), ("GRU <linear_before_reset = 1,", 3), ("LSTM", 4)])
def test_recurrent_layers_on_sequences_of_unequal_length(op, gates):
    text = f"""(float[4, 2, 3] x, int32[2] lengths) => (float[] y, float[] last) {{
        y, last = {op if "<" in op else f"{op} <"} hidden_size = 5, direction = "bidirectional"> (x, w, r, b, lengths)
    }}"""
    model = model_of(text, w=normal(2, 5 * gates, 3), r=normal(2, 5 * gates, 5), b=normal(2, 10 * gates))
    assert_agrees(model, Model(model, "interpreter"), normal(4, 2, 3), np.array([4, 2], np.int32))


def test_fully_masked_row_of_attention_is_zeros(device):
    model = model_of(
        "(float[1, 1, 2, 4] x, bool[2, 2] mask) => (float[1, 1, 2, 4] y) { y = Attention (x, x, x, mask) }", 23
    )
    x, mask = np.ones((1, 1, 2, 4), np.float32), np.array([[False, False], [True, False]])
    assert gaia.compile(model, device)(x, mask)[0, 0].tolist() == [[0] * 4, [1] * 4]


def test_models_own_functions():
    text = """(float[4] x) => (float[4] y) { y = local.Leak <slope = 0.25> (x) }
        <domain: "local", opset_import: ["": 18]>
        Leak <slope> (a) => (b) { b = LeakyRelu <alpha: float = @slope> (a) }"""
    model = model_of(text, imports=', "local": 1')
    assert_agrees(model, Model(model, "interpreter"), normal(4))


def test_unsupported_nodes_share_one_message():
    text = """(float[2, 2] x, string[1] words) => (float[] y) {
        a = Det (x) b = NonZero (a) c = Relu (b) y = vendor.Magic (c)
    }"""
    model = model_of(text, imports=', "vendor": 1')
    with pytest.raises(gaia.GaiaError, match=r"support Det, NonZero, the element type STRING, vendor\.Magic$"):
        Model(model)
    assert not backend.is_compatible(model)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("y = Relu <slope = 2> (x)", "<onnx>:1: Relu: .*slope"),
        ("a = Neg (x) y = Relu (missing)", "<onnx>:2: Relu: nothing defines the value 'missing'"),
        ("y = MatMul (x, x)", "MatMul: matmul cannot multiply"),
        ("a = ArgMax (x) y = ConstantOfShape (a)", "ConstantOfShape: .*known only when the program runs"),
    ],
)
def test_bad_node_is_named(text, message):
    with pytest.raises(gaia.GaiaError, match=message):
        Model(model_of(f"(float[2, 3] x) => (float[] y) {{ {text} }}"), "interpreter")(normal(2, 3))


def test_bad_inputs_are_named():
    model = Model(heads(), "interpreter")
    for inputs in ([normal(2, 5, 7)], [normal(2, 8)], [normal(2, 5, 8).astype(float)]):
        with pytest.raises(gaia.GaiaError, match=r"input 'x' must be float32\[batch, length, 8\]"):
            model(*inputs)
    with pytest.raises(gaia.GaiaError, match=r"takes \['x'\]"):
        model(z=normal(2, 5, 8))


def test_strided_inputs_and_other_libraries(device):
    torch, model = pytest.importorskip("torch"), Model(heads(), device)
    assert_agrees(heads(), lambda x: model(torch.from_numpy(x)).numpy(), normal(8, 5, 2).T)


def test_standard_interface():
    assert issubclass(backend, onnx.backend.base.Backend)
    assert_agrees(heads(), lambda x: backend.prepare(heads(), "interpreter").run({"x": x})["y"], normal(2, 5, 8))
    (y,) = backend.run_node(onnx.helper.make_node("Neg", ["x"], ["y"]), [normal(3)])
    np.testing.assert_array_equal(y, -normal(3))


@pytest.fixture
def path(tmp_path):
    onnx.save(heads(), tmp_path / "heads.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    return str(tmp_path / "heads.onnx")


def test_external_data(path, tmp_path):
    model = gaia.compile(path, "interpreter")
    assert_agrees(heads(), pickle.loads(pickle.dumps(model)), normal(2, 5, 8))
    with pytest.raises(gaia.GaiaError, match="in another file"):
        Model(onnx.load(path, load_external_data=False))
    (tmp_path / "weights").unlink()
    with pytest.raises(gaia.GaiaError, match="cannot read"):
        gaia.compile(path)


def replace_with_symlink(path, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    path.rename(target)
    path.symlink_to(os.path.relpath(target, path.parent))


def save_with_external_data(directory):
    """The model computes `2 * x + 3`, from an initializer and a constant inside a subgraph."""
    text = """(float[2] x, bool flag) => (float[2] y) {
        scaled = Mul (x, scale)
        y = If (flag) <
            then_branch = add () => (float[2] sum) { bias = Constant <value = float {0}> () sum = Add (scaled, bias) },
            else_branch = keep () => (float[2] same) { same = Identity (scaled) }>
    }"""
    model = model_of(text, scale=np.float32([2, 2]))
    model.graph.node[1].attribute[0].g.node[0].attribute[0].t.CopyFrom(onnx.numpy_helper.from_array(np.float32(3)))
    directory.mkdir(parents=True)
    options = {"location": "weights", "size_threshold": 0, "convert_attribute": True}
    onnx.save(model, directory / "model.onnx", save_as_external_data=True, **options)
    return directory / "model.onnx"


@pytest.mark.parametrize("has_shared_blobs", [False, True])
def test_external_data_loads_from_hugging_face_cache(tmp_path, has_shared_blobs):
    repository = tmp_path / "models--owner--name"
    model_path = save_with_external_data(repository / "snapshots" / "revision" / "onnx")
    replace_with_symlink(model_path, repository / "blobs" / "1a")
    replace_with_symlink(model_path.with_name("weights"), repository / "blobs" / "2b")
    if has_shared_blobs:
        replace_with_symlink(repository / "blobs" / "2b", tmp_path / "blobs" / "3c" / "3c4d")
    assert gaia.compile(model_path, "interpreter")(np.float32([1, 5]), np.array(True)).tolist() == [5, 13]


def test_external_data_follows_symlinks_within_model_directory(tmp_path):
    model_path = save_with_external_data(tmp_path / "model")
    replace_with_symlink(model_path.with_name("weights"), tmp_path / "model" / "data" / "v1")
    (tmp_path / "alias").symlink_to("model")
    model = gaia.compile(tmp_path / "alias" / "model.onnx", "interpreter")
    assert model(np.float32([1, 5]), np.array(True)).tolist() == [5, 13]


@pytest.mark.parametrize("link_count", [1, 2])
def test_external_data_symlink_outside_model_is_refused(tmp_path, link_count):
    repository = tmp_path / "models--owner--name"
    model_path = save_with_external_data(repository / "snapshots" / "revision")
    links = [model_path.with_name("weights"), repository / "blobs" / "2b"][:link_count]
    for link, target in zip(links, [*links[1:], tmp_path / "unrelated"], strict=True):
        replace_with_symlink(link, target)
    with pytest.raises(gaia.GaiaError, match=r"'weights' links to .*unrelated, outside"):
        gaia.compile(model_path)


@pytest.mark.parametrize("location", ["../unrelated", "{}/unrelated"])
def test_external_data_location_outside_model_is_refused(tmp_path, location):
    model_path = save_with_external_data(tmp_path / "model")
    (tmp_path / "unrelated").write_bytes(bytes(64))
    model = onnx.load(model_path, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location.format(tmp_path)
    model_path.write_bytes(model.SerializeToString())
    with pytest.raises(gaia.GaiaError, match="must be a relative path"):
        gaia.compile(model_path)


@pytest.mark.parametrize("dynamic", [None, {"x": 0}])
def test_default_initializer_is_overridden_by_name(device, dynamic):
    text = """(float[40] scale, float[n, 40] x, float[40] offset) => (float[n, 40] y) {
        scaled = Mul (x, scale)
        y = Add (scaled, offset)
    }"""
    proto = model_of(text, scale=normal(2, 40)[0], offset=normal(2, 40)[1])
    session = create_session(proto)
    model = Model(proto, device, dynamic=dynamic)
    for seed, names in enumerate([[], ["scale"], ["offset"], ["offset", "scale"], ["scale"], []]):
        inputs = {"x": normal(3, 40)} | dict(zip(names, normal(seed + 2, 40), strict=False))
        np.testing.assert_allclose(model(**inputs), session.run(None, inputs)[0], rtol=1e-5, atol=1e-5)


def test_default_initializer_override_is_checked():
    text = "(float[6] x, int64[2] shape) => (float[a, b] y) { flat = Mul (x, scale) y = Reshape (flat, shape) }"
    model = Model(model_of(text, shape=np.int64([2, 3]), scale=normal(6)), "interpreter")
    assert model(normal(6)).shape == (2, 3)
    assert model(normal(6), shape=np.int64([6, 1])).shape == (6, 1)
    with pytest.raises(gaia.GaiaError, match=r"input 'shape' must be int64\[2\]"):
        model(normal(6), shape=normal(2))
    with pytest.raises(gaia.GaiaError, match=r"takes \['x'\] and optionally \['shape'\]"):
        model(normal(6), scale=normal(6))


@pytest.mark.parametrize("contents", [b"", b"not a model", heads().SerializeToString()[:200]])
def test_damaged_file(tmp_path, contents):
    (tmp_path / "bad.onnx").write_bytes(contents)
    with pytest.raises(gaia.GaiaError, match=r"bad\.onnx"):
        gaia.compile(tmp_path / "bad.onnx")


def test_gaia_run(path, tmp_path, device):
    def run(x):
        np.save(tmp_path / "x.npy", x)
        assert not main.main(["run", path, f"{tmp_path}/x.npy", "-o", f"{tmp_path}/y.npz", "--check", "-d", device])
        return np.load(tmp_path / "y.npz")["result0"]

    assert_agrees(heads(), run, normal(2, 5, 8))


def test_gaia_opt(path, capsys):
    assert not opt.main([path, "--size", "batch=2", "--size", "length=5"])
    run = gaia.compile(capsys.readouterr().out, "interpreter")
    assert_agrees(heads(), lambda x: run(x, normal(8, 6), normal(6)), normal(2, 5, 8))
    assert opt.main([path, "--size", "width=2"])
    assert "no sizes named ['width']" in capsys.readouterr().err
