"""Prints every GPU row for exported files: parity, CPU fallbacks, latency, and files to results.

python -m benchmarks.gpu FILE.onnx ... [--places DIR]

It needs onnxruntime-gpu and PyTorch for CUDA, but neither TensorFlow nor Keras.
"""

import argparse
import time
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime as ort
import torch

from benchmarks import peers
from benchmarks.timing import describe_machine, format_duration, print_table, time_interleaved
from keras_vlad import Encoder, Index, data, export
from keras_vlad.runtime.ort_session import CUDA, ExecutionProvider
from keras_vlad.runtime.probes import make_synthetic_images

PARITY_IMAGE_COUNT = 64


def count_cpu_nodes(path: Path) -> Counter[str]:
    """Returns the number of nodes of each operator that the CUDA provider leaves to the CPU."""
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    session = ort.InferenceSession(path, options, [CUDA], [ExecutionProvider(CUDA).options])
    subgraphs = [graph for graph in session.get_provider_graph_assignment_info() if graph.ep_name != CUDA]
    return Counter(node.op_type for subgraph in subgraphs for node in subgraph.get_nodes())


def measure_parity(paths: list[Path], images: list) -> Iterator[list]:
    """Yields the distance to Keras on each file's probes, and to the same file on the CPU on `images`."""
    for path in paths:
        rows = [row for row in export.check(path, device="cuda").rows if row.provider == CUDA]
        cpu_nodes = ", ".join(
            f"{count} {operator}" for operator, count in count_cpu_nodes(path).most_common()
        )
        expected = Encoder(path, backend="onnxruntime").embed(images)
        for row in rows:
            actual = Encoder(path, device="cuda", tf32=row.arithmetic != "float32").embed(images)
            image_distance = f"{np.linalg.norm(actual - expected, axis=1).max():.1e}" if images else ""
            verdict = "pass" if row.passed else "FAIL"
            yield [path.stem, row.arithmetic, f"{row.distance:.1e}", verdict, image_distance, cpu_nodes]


def measure_latency(paths: list[Path]) -> Iterator[list]:
    """Yields the time per batch, from host memory to host memory, beside eager float16 PyTorch."""
    for path in paths:
        encoder = Encoder(path, device="cuda")
        if not encoder.info.name.startswith("netvlad_"):
            continue
        size = encoder.info.resize.height, encoder.info.resize.width
        run_peer = peers.create_torch_runners(encoder.info.name, size, "cuda")["float16, PyTorch"]
        for batch_size in (1, 32):
            images = make_synthetic_images(batch_size, *size)
            encoder.warm_up(images.shape)
            calls = {"peer": partial(run_peer, images), "encoder": partial(encoder.run, images)}
            peer_seconds, seconds = time_interleaved(calls, rounds=9, warmups=5, repeats=10, pause=0).values()
            shape = "x".join(map(str, images.shape[:3]))
            yield [
                path.stem,
                shape,
                format_duration(peer_seconds),
                format_duration(seconds),
                f"{peer_seconds / seconds:.2f}x",
            ]


def measure_search(paths: list[Path], places: data.Places) -> Iterator[list]:
    """Yields the time per image to index and to search files with verification, and the recall@1."""
    database, queries = (
        [places.photos[index] for index in part] for part in (places.database, places.queries)
    )
    for path in paths:
        index = Index(Encoder(path, device="cuda"))
        if index.info.takes != "image":
            continue
        start = time.perf_counter()
        index.add(database)
        indexed = time.perf_counter()
        results = index.search_all(queries, top=1)
        index_seconds, search_seconds = indexed - start, time.perf_counter() - indexed
        best = places.database[[(result.matches + result.rejected)[0].row for result in results]]
        errors = np.linalg.norm(places.positions[best] - places.positions[places.queries], axis=1)
        times = format_duration(index_seconds / len(database)), format_duration(search_seconds / len(queries))
        yield [path.stem, *times, f"{100 * np.mean(errors <= 25):.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path, help="files exported with --target cuda")
    parser.add_argument("--places", type=data.places, help="a directory with a database and queries")
    options = parser.parse_args()
    images = list(options.places.photos) if options.places else []
    print(f"{torch.cuda.get_device_name()}; {describe_machine()}; onnxruntime {ort.__version__}\n")
    print_table(
        ["File", "Precision", "L2 to Keras", "Verdict", "L2 to the CPU, on images", "Nodes on the CPU"],
        measure_parity(options.files, images[:: len(images) // PARITY_IMAGE_COUNT + 1]),
    )
    print()
    print_table(["File", "Batch", "PyTorch, float16", "Encoder", "Speedup"], measure_latency(options.files))
    if options.places:
        print()
        header = ["File", "Index, per image", "Search, per query", "Verified recall@1"]
        print_table(header, measure_search(options.files, options.places))


if __name__ == "__main__":
    main()
