"""Time and memory against dataset size: `python -m benchmarks.scale LONDON DBSTRUCT_DIRECTORY`.

London is replicated, each copy 10 km further east. The model is small and the images are 48x64, so that the
library's overhead dominates. Mining runs on Pitts250k's real positions, with random similarities.
"""

import argparse
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import keras_vlad
from benchmarks.timing import describe_machine, format_duration, print_table, run_in_subprocess
from keras_vlad.specs.presets import PAPER_RECIPE

OPERATIONS = ("fit", "whiten", "evaluate", "index")


def replicate_dataset(london: Path, output_directory: Path, copy_count: int) -> None:
    for path in london.resolve().rglob("*.jpg"):
        _, easting, name_suffix = path.name.split("@", 2)
        directory = output_directory / path.parent.relative_to(london.resolve())
        directory.mkdir(parents=True, exist_ok=True)
        for copy_index in range(copy_count):
            (directory / f"@{float(easting) + 10_000 * copy_index:.2f}@{name_suffix}").symlink_to(path)


def time_operation(name: str, directory: Path) -> float:
    from keras_vlad.workflows.evaluate import evaluate

    train, val = directory / "train", directory / "val"
    start = time.perf_counter()
    if name == "fit":
        model = keras_vlad.zoo.build("netvlad_mobilenetv3", image_size=(48, 64))
        model.fit(keras_vlad.data.places(train), validation_data=keras_vlad.data.places(val), epochs=1)
        model.save(directory / "model.keras")
    elif name == "whiten":
        model = keras_vlad.zoo.load(directory / "model.keras")
        model.whiten(train, dim=256)
        model.export(directory / "model.onnx", format="onnx", target="cpu")
    elif name == "evaluate":
        evaluate(keras_vlad.Encoder(directory / "model.onnx"), keras_vlad.data.places(val))
    else:
        keras_vlad.Index.build(directory / "model.onnx", val, directory / "index")
    return time.perf_counter() - start


def time_mining(path: Path) -> float:
    from keras_vlad.training.places.mining import TupleMiner

    start, rng = time.perf_counter(), np.random.default_rng(0)

    def sample_similarities(queries: np.ndarray, candidates: np.ndarray) -> np.ndarray:
        return rng.random((len(queries), len(candidates)), np.float32)

    miner = TupleMiner(keras_vlad.data.places(path), PAPER_RECIPE)
    query_indices = rng.permutation(len(miner.queries))[: PAPER_RECIPE.refresh]
    miner.mine_tuples(query_indices, sample_similarities, PAPER_RECIPE.margin, rng)
    return time.perf_counter() - start


def measure_scaling(london: Path, dbstruct: Path, copy_counts: list[int]) -> Iterator[tuple[str, str, str]]:
    for copy_count in copy_counts:
        with tempfile.TemporaryDirectory() as scratch:
            replicate_dataset(london, Path(scratch), copy_count)
            for name in OPERATIONS:
                seconds, peak_gb = run_in_subprocess(time_operation, name, Path(scratch))
                yield f"`{name}`, London x {copy_count}", format_duration(seconds), f"{peak_gb:.1f} GB"
    seconds, peak_gb = run_in_subprocess(time_mining, dbstruct / "pitts250k_train.mat")
    yield (
        "Pitts250k-train: all positives, and one round of mining",
        format_duration(seconds),
        f"{peak_gb:.1f} GB",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("london", type=Path)
    parser.add_argument("dbstruct", type=Path)
    parser.add_argument("--copies", type=int, nargs="*", default=[1, 10])
    args = parser.parse_args()
    print(describe_machine(), end="\n\n")
    print_table(
        ["Operation", "Time", "Peak memory"], measure_scaling(args.london, args.dbstruct, args.copies)
    )


if __name__ == "__main__":
    main()
