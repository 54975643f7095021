"""Time and memory of loading and scoring benchmarks at full size, on random descriptors.

python -m benchmarks.metrics DBSTRUCT_DIRECTORY
"""

import argparse
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.timing import describe_machine, format_duration, print_table
from keras_vlad import data
from keras_vlad.metrics.recall import compute_recall_at_n
from keras_vlad.metrics.verification import compute_tar_at_far
from keras_vlad.numerics.normalization import l2_normalize

IJB_B_GALLERY, IJB_B_PROBES, IJB_B_FACES = 1845, 10_270, 227_630


def generate_descriptors(count: int, dim: int) -> np.ndarray:
    return l2_normalize(np.random.default_rng(0).standard_normal((count, dim), np.float32))


def measure_cost(function: Callable[[], object]) -> list[str]:
    """Returns the formatted time of one call, and the peak allocated memory of a second, traced call."""
    start = time.perf_counter()
    function()
    seconds = time.perf_counter() - start
    tracemalloc.start()
    function()
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return [format_duration(seconds), f"{peak_bytes / 1e6:,.0f} MB"]


def measure_places(path: Path, dim: int) -> list[str]:
    places = data.places(path)
    descriptors = generate_descriptors(len(places), dim)
    pair_count = len(places.queries) * len(places.database)
    cost = measure_cost(
        lambda: compute_recall_at_n(descriptors, data.places(path).get_ground_truth(), (1, 5, 10, 100))
    )
    return [f"{path.stem}, recall@1 to 100, {dim} dimensions", f"{pair_count:,}", *cost]


def measure_faces(pair_count: int) -> list[str]:
    """Writes protocol files of IJB-B's size with `pair_count` pairs, and measures loading and scoring."""
    rng = np.random.default_rng(0)
    template_count = IJB_B_GALLERY + IJB_B_PROBES
    descriptors = generate_descriptors(template_count, 128)
    columns = [
        rng.integers(IJB_B_GALLERY, size=pair_count),
        rng.integers(IJB_B_GALLERY, template_count, pair_count),
    ]
    columns.append((rng.random(pair_count) < 0.001).astype(int))
    with tempfile.TemporaryDirectory() as scratch:
        with Path(scratch, "ijbb_face_tid_mid.txt").open("w") as file:
            file.writelines(f"{face}.jpg {face % template_count} {face}\n" for face in range(IJB_B_FACES))
        with Path(scratch, "ijbb_name_5pts_score.txt").open("w") as file:
            file.writelines(f"{face}.jpg 38 52 74 52 56 72 42 92 71 92 0.9\n" for face in range(IJB_B_FACES))
        with Path(scratch, "ijbb_template_pair_label.txt").open("w") as file:
            file.writelines(map("{} {} {}\n".format, *(column.tolist() for column in columns), strict=True))

        def score_pairs() -> None:
            templates = data.templates(scratch, images=scratch)
            compute_tar_at_far(
                descriptors, templates.pairs, templates.is_genuine, (1e-5, 1e-4, 1e-3, 1e-2, 1e-1)
            )

        return ["Lists of IJB-B's size, 1:1, 128 dimensions", f"{pair_count:,}", *measure_cost(score_pairs)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dbstruct", type=Path, help="directory of the Pittsburgh and Tokyo .mat files")
    parser.add_argument("--sets", nargs="*", default=["pitts250k_test", "tokyo247", "tokyoTM_val"])
    parser.add_argument("--dim", type=int, default=256)
    parser.add_argument("--pairs", type=int, default=8_000_000)
    args = parser.parse_args()
    benchmarks = [partial(measure_places, args.dbstruct / f"{name}.mat", args.dim) for name in args.sets]
    benchmarks.append(partial(measure_faces, args.pairs))
    print(describe_machine(), end="\n\n")
    print_table(
        ["Load and score", "Pairs", "Time", "Peak memory excluding descriptors"],
        (run() for run in benchmarks),
    )


if __name__ == "__main__":
    main()
