"""ONNX export of zoo models: the file format and the validation of arguments."""

import subprocess
import sys

import keras
import numpy as np
import onnx
import pytest
from PIL import Image

import keras_vlad
from keras_vlad.core.errors import ExportError, InputError
from keras_vlad.export import onnx_file, to_onnx
from keras_vlad.export.passes.graphs import get_constant
from keras_vlad.runtime.probes import make_synthetic_images
from tests.export import models
from tests.export.models import get_max_distance, run_onnx

TARGETS = ("portable", "cpu", "cuda")


@pytest.fixture(scope="module")
def export_paths(place_model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("exports")
    return {
        target: to_onnx(place_model, directory / f"{target}.onnx", target=target).path for target in TARGETS
    }


def list_tensor_specs(values):
    return [
        (
            value.name,
            onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type).name,
            [dim.dim_param or dim.dim_value for dim in value.type.tensor_type.shape.dim],
        )
        for value in values
    ]


@pytest.mark.parametrize("target", TARGETS)
def test_file_has_documented_interface(export_paths, place_model, target):
    onnx_model = onnx.load(export_paths[target])
    onnx.checker.check_model(onnx_model, full_check=True)
    assert list_tensor_specs(onnx_model.graph.input) == [("image", "uint8", ["batch", "height", "width", 3])]
    assert list_tensor_specs(onnx_model.graph.output) == [
        ("descriptor", "float32", ["batch", 64]),
        ("local", "float32", ["batch", "local_1", "local_2", 16]),
    ]
    assert [(opset.domain, opset.version) for opset in onnx_model.opset_import] == [("", 18)]
    assert keras_vlad.Encoder(export_paths[target]).info == place_model.info


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("shape", [(1, 33, 47), (3, 70, 18)])
def test_file_matches_keras_at_any_batch_and_size(export_paths, place_model, target, shape):
    images = make_synthetic_images(*shape)
    assert get_max_distance(run_onnx(export_paths[target], image=images)[0], place_model(images)) < 1e-4


def test_zero_padding_fuses_into_max_pool(tmp_path):
    image = keras.Input((None, None, 3))
    x = keras.layers.ZeroPadding2D(1)(keras.layers.Conv2D(8, 3, activation="relu")(image))
    stem = keras.Model(image, keras.layers.MaxPooling2D(3, 2)(x))
    model = keras_vlad.zoo.build("max", backbone=stem, image_size=(33, 48))
    path, images = to_onnx(model, tmp_path / "m.onnx", target="cpu").path, make_synthetic_images(2, 33, 48)
    assert "Pad" not in {node.op_type for node in onnx.load(path).graph.node}
    assert get_max_distance(run_onnx(path, image=images)[0], model(images)) < 1e-4


def test_cpu_target_keeps_only_strided_convolution(export_paths):
    operators = [node.op_type for node in onnx.load(export_paths["cpu"]).graph.node]
    assert (operators.count("Conv"), operators.count("Scan"), operators.count("MaxPool")) == (1, 3, 0)
    assert export_paths["cpu"].stat().st_size < 1.5 * export_paths["portable"].stat().st_size


def test_sample_images_are_not_stored(export_paths, place_model, images, tmp_path):
    with_images = onnx.load(to_onnx(place_model, tmp_path / "m.onnx", photos=images).path)
    without_images = onnx.load(export_paths["portable"])
    assert with_images.metadata_props == without_images.metadata_props
    assert sorted(t.raw_data for t in with_images.graph.initializer) == sorted(
        t.raw_data for t in without_images.graph.initializer
    )


def test_parity_failure_keeps_previous_file(export_paths, place_model, tmp_path, monkeypatch):
    def perturb_weights(graph, *_):
        kernel = max(graph.graph.initializers.values(), key=lambda value: value.const_value.size)
        kernel.const_value = onnx_file.ir.tensor(get_constant(kernel) * np.float32(1.05))
        return graph

    monkeypatch.setattr(onnx_file, "optimize_model", perturb_weights)
    previous_content = export_paths["cpu"].read_bytes()
    (tmp_path / "m.onnx").write_bytes(previous_content)
    with pytest.raises(ExportError, match=r"(?s)differs from Keras.*FAIL"):
        to_onnx(place_model, tmp_path / "m.onnx")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [previous_content]


def test_fixed_size_resize_matches_pillow(images, tmp_path):
    model = models.build_place_model(images, 8, image_size=(40, 56))
    path = to_onnx(model, tmp_path / "m.onnx", target="cpu").path
    frame = make_synthetic_images(1, 211, 250)
    resized = np.array(Image.fromarray(frame[0]).resize((56, 40), Image.Resampling.BILINEAR))
    descriptor = run_onnx(path, image=frame)[0]
    assert get_max_distance(descriptor, model(frame)) < 1e-4
    assert (
        get_max_distance(descriptor, run_onnx(path, image=resized[None])[0]) < 0.1
    )  # Pillow rounds to uint8.


def test_whitened_and_reloaded_model_exports(images, tmp_path):
    model = models.build_place_model(images, 8, image_size=(32, 32))
    model.whiten(images, dim=6)
    model.save(tmp_path / "m.keras")
    keras_vlad.zoo.load(tmp_path / "m.keras").export(tmp_path / "m.onnx", format="onnx")
    assert get_max_distance(keras_vlad.Encoder(tmp_path / "m.onnx").embed(images), model.embed(images)) < 1e-3


@pytest.mark.parametrize(
    "options", [{}, {"target": "cpu"}, {"target": "cuda", "precision": "float16"}, {"precision": "int8"}]
)
def test_set_model_accepts_any_set_size(set_model, tmp_path, options):
    faces = make_synthetic_images(40, 24, 24)
    path = to_onnx(set_model, tmp_path / "m.onnx", photos=faces, **options).path
    graph = onnx.load(path).graph
    assert list_tensor_specs(graph.input) == [
        ("images", "uint8", ["sets", "members", "height", "width", 3]),
        ("weights", "float32", ["sets", "members"]),
    ]
    assert list_tensor_specs(graph.output) == [
        ("descriptor", "float32", ["sets", 128]),
        ("contribution", "float32", ["sets", "members"]),
    ]

    tolerance = {"float16": 0.02, "int8": 0.25}.get(options.get("precision"), 1e-4)
    sets, expected = [faces[:3], faces[3:4]], set_model.embed_sets([faces[:3], faces[3:4]])
    weights = np.array([[1, 1, 1], [1, 0, 0]], np.float32)
    descriptors, contributions = run_onnx(path, images=faces[:6].reshape(2, 3, 24, 24, 3), weights=weights)
    assert get_max_distance(descriptors, expected) < tolerance
    np.testing.assert_array_equal(contributions > 0, weights > 0)
    assert get_max_distance(keras_vlad.Encoder(path).embed_sets(sets), expected) < tolerance


def test_vector_set_model_exports(tmp_path):
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(60, 12)).astype(np.float32)
    model = keras_vlad.zoo.build("ghostvlad_vectors", clusters=2)
    model.adapt(keras_vlad.data.identities(vectors, np.arange(60) % 10))
    encoder = keras_vlad.Encoder(to_onnx(model, tmp_path / "m.onnx", photos=vectors).path)
    sets, tracks = [vectors[:4], vectors[4:5]], [["a", "a", "a", None], [None]]
    assert (
        get_max_distance(encoder.embed_sets(sets, tracks=tracks), model.embed_sets(sets, tracks=tracks))
        < 1e-4
    )
    with pytest.raises(InputError, match=r"\(members, 12\)"):
        encoder.embed_sets([vectors[:, :5]])
    with pytest.raises(InputError, match="NaN"):
        encoder.embed_sets([vectors * np.nan])
    with pytest.raises(InputError, match="embed_sets"):
        encoder.embed(["a.jpg"])


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("m.onnx", {"target": "gpu"}, "Unknown target"),
        ("m.onnx", {"precision": "float61"}, "Did you mean 'float16'"),
        ("m.onnx", {"precision": "int8"}, "requires calibration images"),
        ("m.onnx", {"photos": "missing_directory"}, "Cannot read the directory"),
        ("m.onnx", {"photos": []}, "no readable image"),
        ("model.keras", {}, "not an ONNX file that keras-vlad wrote"),
        ("model.keras/m.onnx", {}, "Cannot write"),
    ],
)
def test_invalid_arguments_raise_and_write_nothing(place_model, tmp_path, name, options, message):
    (tmp_path / "model.keras").write_text("user data")
    with pytest.raises(InputError, match=message):
        to_onnx(place_model, tmp_path / name, **options)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["user data"]


def test_model_without_vocabulary_is_rejected(tmp_path):
    with pytest.raises(InputError, match="adapt"):
        to_onnx(keras_vlad.zoo.build("netvlad", backbone=models.build_backbone(8)), tmp_path / "m.onnx")


def test_package_import_loads_no_framework():
    code = "import sys, keras_vlad.export; print({'keras', 'tensorflow', 'onnx'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_export_command_converts_keras_file(cli, set_model, tmp_path):
    set_model.save(tmp_path / "m.keras")
    result = cli("export", tmp_path / "m.keras", tmp_path / "m.onnx", "--precision", "float16")
    assert "top-1 agreement" in result.stdout
    assert "vocabulary: fitted" in result.stderr
    assert keras_vlad.Encoder(tmp_path / "m.onnx").precision == "float16"
    assert ".onnx" in cli("export", tmp_path / "m.keras", tmp_path / "m.keras", fails=True).stderr
