"""End-to-end search latency and recall of each model, against DINOv2-small in its fastest runtime.

OPENBLAS_THREAD_TIMEOUT=16 python -m benchmarks.answers LONDON/val --photos LONDON/train --picture F.png
"""

import argparse
import json
from collections.abc import Callable, Iterator
from itertools import cycle
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks import exports, peers
from benchmarks.timing import describe_machine, format_duration, print_table, time_interleaved
from keras_vlad import Index, data
from keras_vlad.specs.backbones import BACKBONES
from keras_vlad.specs.presets import RECOMMENDED_PRESET

MODELS = [f"netvlad_{backbone}" for backbone in ("mobilenetv3", "resnet18", "resnet50", "dinov2_small")]
QUERIES_PER_ROUND = 20


def build_index(model_path: Path, places: data.Places) -> tuple[Index, dict[str, float]]:
    """Returns an index of the database, and its recall@1 without and with verification. Both are cached."""
    index_directory, recall_path = model_path.with_suffix(".index"), model_path.with_suffix(".json")
    if not recall_path.exists():
        index, ground_truth = Index(model_path), places.get_ground_truth()
        index.add([places.photos[image_id] for image_id in ground_truth.database])
        index.save(index_directory)
        queries = index.describe([places.photos[image_id] for image_id in ground_truth.queries])

        def compute_recall(verify: bool) -> float:
            results = index.search_all(queries, top=1, verify=verify)
            top_entry_ids = [(result.matches + result.rejected)[0].row for result in results]
            distances = ground_truth.compute_distances(
                ground_truth.queries, ground_truth.database[top_entry_ids]
            )
            return 100 * float(np.mean(distances <= ground_truth.radius))

        recall_path.write_text(json.dumps({"plain": compute_recall(False), "verified": compute_recall(True)}))
    return Index.open(index_directory), json.loads(recall_path.read_text())


def create_peer_searches(entry_count: int, directory: Path) -> Iterator[tuple[str, Callable[[str], object]]]:
    """Yields searches with Pillow's draft decoding, OpenVINO and one matrix product, without verification."""
    size = BACKBONES["dinov2_small"].image_size
    database = np.random.default_rng(0).random((entry_count, 64 * 384), np.float32)
    for name, runner in peers.create_exported_runners(RECOMMENDED_PRESET, (1, *size), directory).items():

        def search(path: str, runner: peers.Runner = runner) -> object:
            with Image.open(path) as image:
                image.draft("RGB", size[::-1])
                pixels = np.array(image.convert("RGB").resize(size[::-1], Image.Resampling.BILINEAR))
            return np.argsort(-(database @ runner(pixels[None])[0]))[:5]

        if "OpenVINO" in name:
            yield f"peer, {name.split(',')[0]}", search


def plot_recall_against_latency(results: dict[str, dict[str, float]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((7.5, 4.6), layout="constrained")
    axes = figure.subplots()
    series = [("keras-vlad, verified", "C0", False), ("DINOv2-S in OpenVINO, not verified", "C7", True)]
    for label, color, is_peer in series:
        points = {
            name: (1000 * result["seconds"], result["plain" if is_peer else "verified"])
            for name, result in results.items()
            if name.startswith("peer") == is_peer
        }
        latencies, recalls = zip(*points.values(), strict=True)
        axes.scatter(latencies, recalls, c=color, marker="s" if is_peer else "o", label=label)
        for name, point in points.items():
            text = name.removeprefix("netvlad_").removeprefix("peer, ")
            offset = (0, -14 if ", int8" in name else 6)
            axes.annotate(text, point, offset, textcoords="offset points", ha="center", size=9, color=color)
    axes.set(xlabel=f"End-to-end latency in milliseconds ({describe_machine()})", ylabel="Recall@1 (%)")
    axes.margins(0.1)
    axes.set_xlim(left=0)
    axes.grid(alpha=0.3)
    axes.legend(loc="upper left")
    figure.savefig(path, dpi=110)


def format_row(label: str, result: dict[str, float]) -> list[str]:
    recalls = [f"{result[key]:.1f}" if key in result else "" for key in ("plain", "verified")]
    return [label, format_duration(result["seconds"]), *recalls]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("places", type=data.places, help="a database and its queries, with positions")
    exports.add_arguments(parser, MODELS)
    parser.add_argument("--picture", dest="plot_path", type=Path, help="output file for the recall plot")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    results = {}
    searches: dict[str, Callable[[str], object]] = {}
    for name in args.models:
        variants = ("cpu", "int8") if "resnet50" in name or "dinov2" in name else ("cpu",)
        for variant in variants:
            if model_path := exports.export_model(
                name, variant, args.cache_directory, args.calibration_images
            ):
                label = Path(name).stem + (", int8" if variant == "int8" else "")
                index, results[label] = build_index(model_path, args.places)
                searches[label] = index.search
    # The peer has random weights. With real ones it equals the recommended model without verification.
    _, recalls = build_index(
        exports.export_model(RECOMMENDED_PRESET, "cpu", args.cache_directory), args.places
    )
    for label, search in create_peer_searches(len(args.places.database), args.cache_directory / "peers"):
        results[label], searches[label] = {"plain": recalls["plain"]}, search

    queries = cycle(args.places.photos[image_id] for image_id in args.places.queries)
    contenders = {label: lambda search=search: search(next(queries)) for label, search in searches.items()}
    timings = time_interleaved(contenders, rounds=args.rounds, warmups=8, repeats=QUERIES_PER_ROUND)
    for label, seconds in timings.items():
        results[label]["seconds"] = seconds
    print(f"{describe_machine()}, one query at a time\n")
    rows = [format_row(label, result) for label, result in results.items()]
    print_table(["Model", "Time", "R@1", "Verified R@1"], rows)
    if args.plot_path:
        plot_recall_against_latency(results, args.plot_path)


if __name__ == "__main__":
    main()
