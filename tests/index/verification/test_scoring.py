from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from keras_vlad import Index, Item, classic, data
from keras_vlad.index.calibration.calibrator import disable_verification_if_harmful
from keras_vlad.index.search.pipeline import search_entries
from keras_vlad.index.verification.config import VerificationConfig
from keras_vlad.runtime.embedder import Embedder
from keras_vlad.runtime.info import ModelInfo
from keras_vlad.workflows.evaluate import evaluate
from tests.references import l2_normalize
from tests.streets import render_view, save_image, write_street


class HistogramEmbedder(Embedder):
    """Local features are 8x8 pixel patches. The descriptor is a color histogram, which ignores layout."""

    info = ModelInfo(name="pixels", takes="image", dim=512, fingerprint="", local="patches")
    suffix = ".npz"

    def run_photos(self, pixels, names):
        bins = (pixels // 32) @ [64, 8, 1]
        counts = np.sqrt([np.bincount(image.ravel(), minlength=512) for image in bins])
        outputs = {"descriptor": l2_normalize(counts), "local": self.extract_patches(pixels)}
        return {name: outputs[name] for name in names}

    def extract_patches(self, pixels):
        return (
            pixels.reshape(len(pixels), 12, 8, 16, 8, 3).swapaxes(2, 3).reshape(len(pixels), 12, 16, -1) / 255
        )

    def to_bytes(self):
        return b""


class MisleadingEmbedder(HistogramEmbedder):
    """Local features are random, seeded by the first pixel, and so independent of the place."""

    def extract_patches(self, pixels):
        return np.array([np.random.default_rng(image[0, 0, 0]).normal(size=(12, 16, 32)) for image in pixels])


def shuffle_patches(image, seed=0):
    tiles = image.reshape(12, 8, 16, 8, 3).swapaxes(1, 2).reshape(-1, 8, 8, 3)
    return (
        np.random.default_rng(seed)
        .permutation(tiles)
        .reshape(12, 16, 8, 8, 3)
        .swapaxes(1, 2)
        .reshape(96, 128, 3)
    )


def test_geometry_outweighs_higher_cosine():
    index = Index(HistogramEmbedder())
    index.add([render_view(0), shuffle_patches(render_view(0, 2)), *map(render_view, range(1, 6))])
    unverified, verified = index.search(render_view(0, 2), verify=False), index.search(render_view(0, 2))
    assert (unverified.matches[0].row, unverified.verdict) == (1, None)
    assert verified.matches[0].row == 0 and verified.matches[0].score < unverified.matches[0].score
    assert index.search(render_view(0, 2), top=1).matches == verified.matches[:1]


@pytest.fixture(scope="module")
def impostors(model):
    return Index(model).describe([*map(render_view, range(100, 300))])


# Of the 200 impostors, 3, 0, 1 and 17 are accepted. The limits allow for differences between platforms.
@pytest.mark.parametrize(("places", "limit"), [([3], 6), ([3] * 40, 2), (range(5), 4), (range(60), 21)])
def test_default_threshold_bounds_false_accepts_at_any_index_size(model, impostors, places, limit):
    index = Index(model)
    index.add([render_view(place, step % 2) for step, place in enumerate(places)])
    assert index.search(render_view(3, 3)).matches[0].confidence > 0.98
    assert sum(result.verdict == "match" for result in index.search_all(impostors)) <= limit


@pytest.mark.parametrize(
    "changes",
    [
        {"threshold": 0.4},
        {"default_background_support": 120},
        {"competition_temperature": 1},
        {"reference_patch_count": 600},
        {"inlier_tolerance": 2},
    ],
)
def test_lenient_config_exceeds_false_accept_limit(model, impostors, changes):
    index = Index(model)
    index.add([render_view(place, place % 2) for place in range(5)])
    descriptors, local = np.array([q.descriptor for q in impostors]), [q.local for q in impostors]
    ranked = search_entries(index.store, descriptors, local, 1, config=VerificationConfig(**changes))
    assert ranked.is_accepted.sum() > 4


@pytest.mark.parametrize("name", ["vlad_sift_keypoints", "vlad_orb"])
def test_keypoints_verify_rotated_and_scaled_image(name):
    scene = Image.fromarray(
        np.vstack([np.hstack([render_view(n), render_view(n + 1), render_view(n + 2)]) for n in (0, 3, 6)])
    )
    index = Index(classic.build(name))
    index.add(scene)
    assert index.search(scene.rotate(100).crop((50, 35, 334, 253))).verdict == "match"
    assert index.search(render_view(50)).verdict == "unknown"


def test_textureless_images_match_nothing(model):
    noise = np.random.default_rng(0).normal(size=(3, 240, 320, 3))
    slope = np.linspace(0, 30, 320)[:, None]
    images = [
        0 * noise[0],
        255 + 0 * noise[0],
        8 + 4 * noise[0],
        250 + 3 * noise[1],
        120 + slope + 2 * noise[2],
    ]
    images = [image.clip(0, 255).astype(np.uint8) for image in images]
    index = Index(model)
    index.add([*images, render_view(0)])
    for verify in (True, False):
        assert not any(
            result.matches or result.rejected for result in index.search_all(images, verify=verify)
        )
    assert index.search(images[0]).verdict == "unknown"
    assert index.embed(render_view(0) // 8).any()


def test_missing_local_features_give_no_verdict(model):
    index = Index(model)
    index.add(render_view(0))
    index.add(model.embed([render_view(1)]))
    result = index.search(render_view(1))
    assert (result.verdict, result.matches[0].row) == (None, 1)


def test_unverified_confidence_is_margin_over_ranks_11_to_20():
    index, model = Index(HistogramEmbedder(), verify=False), HistogramEmbedder()
    index.add([*map(render_view, range(40))])
    cosines = np.sort(model.embed([*map(render_view, range(40))]) @ model.embed([render_view(0, 2)])[0])[::-1]
    confidences = [match.confidence for match in index.search(render_view(0, 2), top=3).matches]
    np.testing.assert_allclose(confidences, cosines[:3] - cosines[10:20].mean(), atol=1e-5)


def render_seeded_view(place, step, seed):
    image = render_view(place, step)
    image[0, 0] = seed
    return image


def test_calibration_disables_harmful_verification(captured_logs):
    index, places = Index(MisleadingEmbedder()), [Item(place=str(place)) for place in range(20)]
    index.add([render_seeded_view(place, 0, place) for place in range(20)], places)
    queries = [render_seeded_view(place, 1, (place + 1) % 20) for place in range(20)]
    assert index.search(queries[5]).matches[0].row == 6
    assert index.calibrate(queries, places, false_accept_rate=0.1).measure == "margin"
    assert index.search(queries[5]).matches[0].row == 5 and "Verification lowers" in captured_logs()


def test_true_accept_rate_ignores_verified_confidences_under_margin_calibration():
    index, places = Index(HistogramEmbedder()), [Item(place=str(place)) for place in range(40)]
    index.add([render_view(place) for place in range(40)], places)
    rng = np.random.default_rng(0)
    queries = [
        replace(features, descriptor=l2_normalize(features.descriptor + rng.normal(0, 0.3, 512)))
        for features in index.describe([render_view(place, 1) for place in range(40)])
    ]
    unverified_queries = [replace(features, local=b"") for features in queries]
    expected = index.calibrate(unverified_queries, places, false_accept_rate=0.1)
    actual = index.calibrate(queries[:19] + unverified_queries[19:], places, false_accept_rate=0.1)
    assert actual.measure == "margin" and actual.threshold == expected.threshold
    assert actual.true_accept_rate == expected.true_accept_rate < 0.9


def test_evaluate_reports_harmful_verification(tmp_path):
    for place in range(20):
        save_image(tmp_path / f"database/@{100 * place}@0@.png", render_seeded_view(place, 0, place))
        save_image(
            tmp_path / f"queries/@{100 * place}@0@.png", render_seeded_view(place, 2, (place + 1) % 20)
        )
    result = evaluate(MisleadingEmbedder(), data.places(tmp_path))
    assert result.metrics["verified_recall_at_1"] == result.metrics["recall_at_1"] == 1
    assert "down to 0.0%" in str(result)


def test_evaluate_recall_equals_search_recall(tmp_path):
    distractors = [
        save_image(tmp_path / f"database/@9{n}000@0@30@U@.png", shuffle_patches(render_view(n, 2)))
        for n in range(5)
    ]
    paths = write_street(tmp_path / "database", range(20))
    queries = write_street(tmp_path / "queries", range(20), step=2)
    metrics, index = evaluate(HistogramEmbedder(), data.places(tmp_path)).metrics, Index(HistogramEmbedder())
    index.add(paths + distractors)
    for key, verify in (("verified_recall_at_1", True), ("recall_at_1", False)):
        top_ids = [
            (result.matches + result.rejected)[0].row for result in index.search_all(queries, verify=verify)
        ]
        assert metrics[key] == np.mean(np.equal(top_ids, range(20)))
    assert (metrics["verified_recall_at_1"], metrics["recall_at_1"]) == (1, 0.75)


@pytest.mark.parametrize("has_positions", [True, False])
def test_self_check_disables_harmful_verification(has_positions):
    index, indices = Index(MisleadingEmbedder()), range(60)
    entries = [Item(easting=100 * (n // 2), northing=0) if has_positions else Item() for n in indices]
    index.add([render_seeded_view(n // 2, n % 2, n % 30) for n in indices], entries)
    disable_verification_if_harmful(index.store)
    assert index.search(render_seeded_view(4, 2, 0)).matches[0].row in ((8, 9) if has_positions else (0, 30))


def test_exact_duplicate_does_not_suppress_other_views(model):
    index = Index(model)
    index.add([render_view(0, 4), render_view(0), render_view(0, 8), *map(render_view, range(1, 12))])
    matches = index.search(render_view(0)).matches
    assert [match.row for match in matches] == [1, 0, 2]
    assert matches[0].confidence > matches[1].confidence > matches[2].confidence
