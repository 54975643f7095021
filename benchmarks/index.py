"""The index: scaling to a million vectors, and the overhead of indexing and of a cold search.

    python -m benchmarks.index million
    python -m benchmarks.index overhead MODEL.onnx IMAGES

`million` reads its peak memory from Linux's /proc.
"""

import argparse
import itertools
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import faiss
import numpy as np

from benchmarks.timing import describe_machine, format_duration, print_table, run_python, time_interleaved
from keras_vlad import Encoder, Index
from keras_vlad.media.file_discovery import list_images
from keras_vlad.numerics.normalization import l2_normalize

DIM = 256
BLOCK_SIZE = 10_000
BASELINE_SCRIPT = """
import sys, numpy, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1])
session.run(None, {"image": numpy.zeros((1, int(sys.argv[2]), int(sys.argv[3]), 3), "uint8")})
"""


def read_memory_bytes(field: str) -> int:
    """Returns a field of `/proc/self/status`, such as `"VmRSS"`, in bytes."""
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def generate_descriptor_blocks(count: int, *, seed: int = 1) -> Iterator[np.ndarray]:
    """Yields clustered descriptors: 2,000 scene types, places of each type, and ten views of each place."""
    scene_types = np.random.default_rng(0).standard_normal((2000, DIM), np.float32)
    rng = np.random.default_rng(seed)
    for _ in range(count // BLOCK_SIZE):
        places = scene_types[rng.integers(len(scene_types), size=BLOCK_SIZE // 10)]
        places += rng.standard_normal(places.shape, np.float32)
        yield l2_normalize(places.repeat(10, axis=0) + rng.standard_normal((BLOCK_SIZE, DIM), np.float32))


def measure_large_index(entry_count: int, query_count: int) -> Iterator[tuple[str, str]]:
    initial_bytes = read_memory_bytes("VmRSS")
    index, block_seconds = Index(dim=DIM), []
    for block_index, block in enumerate(generate_descriptor_blocks(entry_count)):
        names = [f"photos/{block_index}/{offset}.jpg" for offset in range(BLOCK_SIZE)]
        start = time.perf_counter()
        index.add(block, names)
        block_seconds.append(time.perf_counter() - start)
    halves = (format_duration(sum(half)) for half in np.array_split(block_seconds, 2))
    yield f"Adding {entry_count:,} named vectors: first half, second half", ", ".join(halves)

    rng = np.random.default_rng(2)  # Each query has a cosine similarity of 0.7 with a stored vector.
    stored = index.store.descriptors.take(rng.integers(entry_count, size=query_count))
    queries = l2_normalize(stored + l2_normalize(rng.standard_normal(stored.shape, np.float32)))
    exact_ids = [result.matches[0].row for result in index.search_all(queries, top=10)]
    memory_ratio = (read_memory_bytes("VmHWM") - initial_bytes) / (4 * DIM * entry_count)
    yield "Peak memory of adding and searching, relative to the vectors", f"{memory_ratio:.2f}x"

    start = time.perf_counter()
    index.compress()
    yield "Compressing", format_duration(time.perf_counter() - start)
    results = index.search_all(queries, top=10)
    hits = [
        any(match.row == exact_id for match in result.matches)
        for result, exact_id in zip(results, exact_ids, strict=True)
    ]
    yield "Exact nearest neighbor in the compressed index's top 10", f"{np.mean(hits):.1%}"

    faiss_index = faiss.IndexFlatIP(DIM)
    faiss_index.add(index.store.descriptors.read())
    for batch, repeats in ((queries[:1], 5), (queries, 1)):
        contenders: dict[str, Callable[[], object]] = {
            "faiss": partial(faiss_index.search, batch, 10),
            "exact": partial(index.search_all, batch, top=10, exact=True),
            "compressed": partial(index.search_all, batch, top=10),
        }
        peer, exact, compressed = time_interleaved(contenders, rounds=3, repeats=repeats).values()
        yield f"Batch of {len(batch)}: faiss", format_duration(peer)
        yield f"Batch of {len(batch)}: exact", f"{format_duration(exact)}, {exact / peer:.2f}x of faiss's"
        yield (
            f"Batch of {len(batch)}: compressed",
            f"{format_duration(compressed)}, {exact / compressed:.1f}x as fast",
        )


def measure_overhead(model_path: Path, image_directory: Path, scratch: Path) -> Iterator[tuple[str, str]]:
    encoder, paths, run_ids = Encoder(model_path), list_images(image_directory), itertools.count()
    contenders: dict[str, Callable[[], object]] = {
        "embed": lambda: encoder.embed(paths),
        "verified": lambda: Index.build(encoder, image_directory, scratch / str(next(run_ids))),
        "unverified": lambda: Index.build(
            encoder, image_directory, scratch / str(next(run_ids)), verify=False
        ),
    }
    embed, verified, unverified = time_interleaved(contenders, rounds=3, warmups=0).values()
    yield f"`Encoder.embed`, {len(paths):,} images", format_duration(embed)
    yield "`Index.build`", f"{format_duration(verified)}, {verified / embed:.2f}x"
    yield "The same with `verify=False`", f"{format_duration(unverified)}, {unverified / embed:.2f}x"

    size = encoder.info.resize.height, encoder.info.resize.width
    search_command = "-m", "keras_vlad", "search"
    contenders = {
        "baseline": lambda: run_python("-c", BASELINE_SCRIPT, model_path, *size),
        "verified": lambda: run_python(*search_command, scratch / "0", paths[0]),
        "unverified": lambda: run_python(*search_command, scratch / "1", paths[0]),
    }
    baseline, verified, unverified = time_interleaved(contenders).values()
    yield "Importing onnxruntime, loading the model, one run", format_duration(baseline)
    yield "Cold `keras-vlad search`", f"{format_duration(verified)}, {verified / baseline:.2f}x"
    yield "The same with no local features", f"{format_duration(unverified)}, {unverified / baseline:.2f}x"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=["million", "overhead"])
    parser.add_argument("model", nargs="?", type=Path)
    parser.add_argument("images", nargs="?", type=Path)
    parser.add_argument("--count", type=int, default=1_000_000, help="number of vectors")
    parser.add_argument("--queries", type=int, default=500)
    args = parser.parse_args()
    print(f"{describe_machine()}\n")
    if args.benchmark == "million":
        print_table(["Measure", "Result"], measure_large_index(args.count, args.queries))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            print_table(["Measure", "Time"], measure_overhead(args.model, args.images, Path(scratch)))


if __name__ == "__main__":
    main()
