"""The cost of verification at 1,000 and 100,000 entries, and the accuracy of its default threshold.

    python -m benchmarks.verification cost MODEL IMAGES
    python -m benchmarks.verification verdicts MODEL PLACES

`cost` runs the model on 64 of the images, and repeats their local features to fill indexes of random
256-dimensional descriptors. The larger index needs 2.4 GB in the temporary directory.
"""

import argparse
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.timing import describe_machine, format_duration, print_table, time_interleaved
from keras_vlad import Index, data
from keras_vlad.index.search.pipeline import search_entries
from keras_vlad.index.storage.store import Store
from keras_vlad.media.file_discovery import list_images
from keras_vlad.metrics.ground_truth import GroundTruth
from keras_vlad.numerics.normalization import l2_normalize

DIM = 256
EXCLUSION_RADIUS_METERS = 200
"""A query is made unknown by excluding the database images within this distance."""


def measure_cost(model: str, image_directory: Path) -> Iterator[list[str]]:
    index, paths, rng = Index(model), list_images(image_directory), np.random.default_rng(0)
    sample_paths = paths[:: max(len(paths) // 64, 1)][:64]
    local_features = [features.local for features in index.describe(sample_paths)]

    def search_random_query(store: Store, verify: bool) -> None:
        query = l2_normalize(rng.standard_normal((1, DIM), np.float32))
        search_entries(
            store, query, [local_features[rng.integers(len(local_features))] if verify else b""], 5
        )

    unverified_index = Index(index.model, verify=False)
    contenders = {
        "unverified": partial(unverified_index.describe, paths[0]),
        "verified": partial(index.describe, paths[0]),
    }
    yield [
        "Extracting features of one image",
        *map(format_duration, time_interleaved(contenders, rounds=15).values()),
        "",
    ]
    for entry_count in (1000, 100_000):
        with tempfile.TemporaryDirectory() as scratch:
            store, directory = Store(DIM), Path(scratch)
            store.update_metadata(info=index.model.info.to_json())
            for _ in range(entry_count // 1000):
                descriptors = l2_normalize(rng.standard_normal((1000, DIM), np.float32))
                choices = rng.integers(len(local_features), size=1000)
                store.add(descriptors, [{}] * 1000, [local_features[choice] for choice in choices])
                store.commit(directory)
            store = Store.open(directory)
            searches = {str(verify): partial(search_random_query, store, verify) for verify in (False, True)}
            timings = map(format_duration, time_interleaved(searches, repeats=20).values())
            bytes_per_entry = sum(file.stat().st_size for file in directory.glob("local*")) / entry_count
            yield [f"Searching {entry_count:,} entries", *timings, f"{bytes_per_entry / 1000:.1f} kB"]


def measure_verdicts(model: str, dataset_path: Path) -> list[str]:
    index, places = Index(model), data.places(dataset_path)
    index.add([places.photos[image_id] for image_id in places.database])
    queries = index.describe([places.photos[image_id] for image_id in places.queries])
    descriptors = np.array([query.descriptor for query in queries])
    local_features = [query.local for query in queries]
    rates = compute_accept_rates(index.store, descriptors, local_features, places.get_ground_truth())
    return [f"{rate:.1%}" for rate in rates]


def compute_accept_rates(
    store: Store, descriptors: np.ndarray, local_features: list[bytes], ground_truth: GroundTruth
) -> list[float]:
    """Returns the fractions of queries accepted correctly, incorrectly, and with their area excluded."""

    def compute_meters(queries: np.ndarray, entry_ids: np.ndarray) -> np.ndarray:
        return ground_truth.compute_distances(ground_truth.queries[queries], ground_truth.database[entry_ids])

    def is_distant(queries: np.ndarray, entry_ids: np.ndarray) -> np.ndarray:
        return compute_meters(queries, entry_ids) > EXCLUSION_RADIUS_METERS

    known = search_entries(store, descriptors, local_features, 1)
    unknown = search_entries(store, descriptors, local_features, 1, candidate_filter=is_distant)
    is_correct = compute_meters(np.arange(len(descriptors))[:, None], known.entry_ids) <= ground_truth.radius
    return [
        np.mean(known.is_accepted & is_correct),
        np.mean(known.is_accepted & ~is_correct),
        np.mean(unknown.is_accepted),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("benchmark", choices=["cost", "verdicts"])
    parser.add_argument("model")
    parser.add_argument("images", type=Path)
    args = parser.parse_args()
    print(describe_machine())
    if args.benchmark == "cost":
        header = ["Step", "Without", "With verification", "Disk per entry"]
        print_table(header, measure_cost(args.model, args.images))
    else:
        header = ["Correct", "Incorrect", "Unknown queries accepted"]
        print_table(header, [measure_verdicts(args.model, args.images)])


if __name__ == "__main__":
    main()
