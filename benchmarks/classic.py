"""Classic models: the speed of `transform` against its peers, and recall on London.

    python -m benchmarks.classic speed LONDON
    python -m benchmarks.classic recall LONDON

`speed` needs the `vlad` package: `pip install --no-deps vlad`.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np
from sklearn.cluster import KMeans

from benchmarks.timing import describe_machine, format_duration, print_table, time_interleaved
from keras_vlad import classic, data
from keras_vlad.classic.features import extract_root_sift
from keras_vlad.media.file_discovery import list_images
from keras_vlad.media.image_loading import load_image
from keras_vlad.metrics.recall import compute_recall_at_n


def compute_reference_vlad(kmeans: KMeans, features: np.ndarray) -> np.ndarray:
    """Computes power-normalized VLAD with scikit-learn's `predict` and a NumPy loop."""
    assignments = kmeans.predict(features)
    residuals = np.zeros_like(kmeans.cluster_centers_)
    for cluster, center in enumerate(kmeans.cluster_centers_):
        residuals[cluster] = (features[assignments == cluster] - center).sum(axis=0)
    descriptor = np.sign(residuals.ravel()) * np.sqrt(np.abs(residuals.ravel()))
    return descriptor / np.linalg.norm(descriptor)


def print_speed(london: Path, image_count: int, clusters: int) -> None:
    from VLAD import vlad

    images = map(load_image, list_images(london / "val")[:image_count])
    feature_sets = [extract_root_sift(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)) for image in images]
    feature_sets = [features for features in feature_sets if len(features)]  # The peers fail on empty sets.
    estimator = classic.VLAD(clusters, normalization="power", max_samples=20_000).fit(feature_sets)
    kmeans = KMeans(clusters, init=estimator.centres_, n_init=1).fit(estimator.centres_)
    peer = vlad.VLAD(128, clusters)
    peer.vocabs, peer.centers = kmeans, kmeans.cluster_centers_

    contenders = {
        "keras-vlad": lambda: estimator.transform(feature_sets),
        "`vlad` package": lambda: np.array([peer._calculate_VLAD(features) for features in feature_sets]),
        "scikit-learn `predict`, NumPy loop": lambda: np.array(
            [compute_reference_vlad(kmeans, features) for features in feature_sets]
        ),
    }
    for transform in contenders.values():
        assert np.einsum("nd,nd->n", transform(), estimator.transform(feature_sets)).mean() > 0.9999
    timings = time_interleaved(contenders, warmups=0)
    mean_feature_count = np.mean([len(features) for features in feature_sets])
    print(f"{len(feature_sets)} images of {mean_feature_count:.0f} RootSIFT features on average,")
    print(f"{clusters} clusters; {describe_machine()}\n")
    rows = [
        (name, format_duration(seconds), f"{seconds / timings['keras-vlad']:.1f}x")
        for name, seconds in timings.items()
    ]
    print_table(["`transform`", "Time", "Relative to keras-vlad"], rows)


def measure_recall(london: Path, presets: list[str], dim: int) -> Iterator[list[str]]:
    train, val = data.places(london / "train"), data.places(london / "val")

    def format_recall(model: classic.ImageModel) -> str:
        recalls = compute_recall_at_n(model.embed(val.photos), val.get_ground_truth())
        return " / ".join(f"{100 * recall:.1f}" for recall in recalls.values())

    for preset in presets:
        model = classic.build(preset)
        row = [f"`{preset}`", f"{model.info.dim:,}", format_recall(model), format_recall(model.adapt(train))]
        yield [*row, format_recall(model.whiten(train, min(dim, model.info.dim // 2)))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=["speed", "recall"])
    parser.add_argument("london", type=Path, help="directory with train/ and val/")
    parser.add_argument("--photos", dest="image_count", type=int, default=1000)
    parser.add_argument("--clusters", type=int, default=64)
    parser.add_argument("--models", nargs="+", default=list(classic.PRESETS))
    parser.add_argument("--dim", type=int, default=1024, help="whitened dimension; at most half the model's")
    args = parser.parse_args()
    if args.benchmark == "speed":
        print_speed(args.london, args.image_count, args.clusters)
    else:
        print("London val, recall@1 / 5 / 10 in percent\n")
        header = ["Model", "Dimensions", "Pretrained codebook", "Fitted on train", "Fitted and whitened"]
        print_table(header, measure_recall(args.london, args.models, args.dim))


if __name__ == "__main__":
    main()
