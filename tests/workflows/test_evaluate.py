import json
import re

import numpy as np
import pytest
from PIL import Image

from keras_vlad import data
from keras_vlad.core.errors import InputError
from keras_vlad.numerics.normalization import l2_normalize
from keras_vlad.runtime.embedder import Embedder
from keras_vlad.runtime.info import ModelInfo
from keras_vlad.workflows.evaluate import evaluate, read_benchmark

RED, GREEN, BLUE, PINK = (255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 60, 30)


class MeanColorModel(Embedder):
    """A model whose descriptor is the normalized mean color."""

    info = None

    def __init__(self, takes="image"):
        self.info = ModelInfo(name="color", takes=takes, dim=3, fingerprint="")

    def run_photos(self, pixels, names):
        return {names[0]: l2_normalize(pixels.mean((1, 2)))}

    def run_set(self, vectors, weights):
        return {"descriptor": l2_normalize(vectors.mean(axis=1)), "contribution": weights}


def write_images(directory, colors):
    for name, color in colors.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        noise = np.random.default_rng(list(name.encode())).integers(2, size=(12, 16, 1))  # Avoids duplicates.
        Image.fromarray((noise * color).astype(np.uint8)).save(directory / name, "PNG")
    return directory


def run_evaluation(directory, takes="image", **options):
    model = MeanColorModel(takes)
    return evaluate(model, read_benchmark(directory, model.info), **options)


@pytest.fixture
def city(tmp_path):
    database = {"database/@0@0@.png": RED, "database/@100@0@.png": GREEN}
    queries = {
        "queries/@5@0@<b onload=x>&.png": RED,
        "queries/@120@0@.png": PINK,
        "queries/@500@0@.png": GREEN,
    }
    return write_images(tmp_path / "city", database | queries)


def test_recall_includes_queries_without_positives(city):
    result = run_evaluation(city)
    assert (result.metrics["recall_at_1"], result.metrics["recall_at_5"]) == (1 / 3, 2 / 3)
    assert result.metrics["queries_without_match"] == 1
    assert re.search(r"Recall@1 +33\.3%", str(result))
    assert run_evaluation(city, radius=10).metrics["recall_at_5"] == 1 / 3
    with pytest.raises(InputError, match="No query has another image within 1 m"):
        run_evaluation(city, radius=1)


def test_report_is_self_contained_and_escapes_names(city, tmp_path):
    run_evaluation(city, report=tmp_path / "report.html")
    html = (tmp_path / "report.html").read_text()
    assert {source[:10] for source in re.findall(r'(?:src|href)="([^"]*)', html)} == {"data:image"}
    assert "image/svg+xml" in html and str(tmp_path) not in html
    assert "<b onload" not in html
    assert (
        html.index("Best")
        < html.index("&lt;b onload=x&gt;&amp;")
        < html.index("Worst")
        < html.index("@120@0@")
    )


def test_unreadable_images_are_skipped_up_to_a_limit(city, tmp_path, captured_logs):
    (city / "queries/@120@0@.png").write_text("?")
    metrics = run_evaluation(city, report=tmp_path / "report.html").metrics
    assert (metrics["recall_at_5"], metrics["unreadable"]) == (1 / 3, 1)
    assert "@120@0@.png" in captured_logs()
    previous_report = (tmp_path / "report.html").read_bytes()
    (city / "database/@0@0@.png").write_text("?")
    with pytest.raises(InputError, match="2 unusable images"):
        run_evaluation(city, report=tmp_path / "report.html")
    assert (tmp_path / "report.html").read_bytes() == previous_report


def test_missing_image_directory_error_names_the_flag(real_data):
    with pytest.raises(InputError, match="--images"):
        run_evaluation(real_data / "formats/dbstruct/pitts30k_test.mat")


def test_holidays_ignores_the_query_image(tmp_path):
    colors = {
        "100000.jpg": RED,
        "100001.jpg": PINK,
        "100100.jpg": (0, 255, 90),
        "100101.jpg": BLUE,
        "100200.jpg": GREEN,
    }
    result = run_evaluation(write_images(tmp_path, colors), report=tmp_path / "report.html")
    assert result.metrics["map"] == pytest.approx((1 + 0.25) / 2)  # The second query's positive has rank 2.


def test_face_metrics_on_directory_per_person(tmp_path):
    faces = {
        "al/1.png": RED,
        "al/2.png": PINK,
        "bo/1.png": GREEN,
        "bo/2.png": GREEN,
        "cy/1.png": BLUE,
        "cy/2.png": RED,
    }
    metrics = run_evaluation(write_images(tmp_path, faces), "images", report=tmp_path / "report.html").metrics
    assert (metrics["pairs"], metrics["same_pairs"]) == (15, 3)
    assert (metrics["tar_at_far_1e-1"], metrics["rank_1"]) == (1 / 3, 0.75)
    assert (tmp_path / "report.html").read_text().count("Score ") == 3 + 3 + 8


def test_lfw_accuracy(tmp_path):
    write_images(tmp_path / "lfw", {"A/A_0001.jpg": RED, "A/A_0002.jpg": PINK, "B/B_0001.jpg": GREEN})
    (tmp_path / "pairs.txt").write_text("2\t1\n" + "A\t1\t2\nA\t1\tB\t1\n" * 2)
    assert run_evaluation(tmp_path, "images").metrics["accuracy"] == 1


def test_vector_sets_require_a_vector_model():
    with pytest.raises(InputError, match="sets of vectors, and color takes images"):
        evaluate(MeanColorModel("images"), data.templates(data.identities(np.eye(4), [1, 1, 2, 2])))


def test_evaluate_command_writes_json_and_report(cli, tmp_path):
    rng = np.random.default_rng(0)
    for frame in range(8):
        image = Image.fromarray(rng.integers(0, 256, (24, 24), np.uint8)).resize((144, 144))
        for traversal in ("day", "night"):
            (tmp_path / traversal).mkdir(exist_ok=True)
            image.save(tmp_path / f"{traversal}/{frame}.png")
    output = cli("evaluate", "vlad_orb", tmp_path, "--json", "--report", tmp_path / "report.html").stdout
    assert json.loads(output).items() >= {"model": "vlad_orb", "recall_at_1": 1, "queries": 8}.items()
    assert "Recall@1" in (tmp_path / "report.html").read_text()
    assert "Cannot tell where" in cli("evaluate", "vlad_orb", tmp_path / "day", fails=True).stderr
