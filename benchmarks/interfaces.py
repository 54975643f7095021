"""Each operation from Python and from the CLI, against the time of its network alone in onnxruntime.

    python -m benchmarks.interfaces MODEL.onnx IMAGES                 a place model
    python -m benchmarks.interfaces FACES.onnx PEOPLE --detector F    a face model; one directory per person

Each operation runs on a small and a large subset of the images. The Python timings are warm: the model is
loaded and has run the operation once. The CLI timings are cold: each starts a new process.
"""

import argparse
import shutil
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import numpy as np

from benchmarks.timing import describe_machine, format_duration, print_table, run_python, time_interleaved
from keras_vlad import Encoder, Index, compare, find_loops, frames_of
from keras_vlad.media.file_discovery import list_images
from keras_vlad.runtime.ort_session import open_session, run_session
from keras_vlad.runtime.probes import make_synthetic_images
from keras_vlad.workflows.embed import embed_folder


@dataclass(frozen=True)
class Operation:
    """An operation on `image_count` images, as a Python call and as the arguments of a command."""

    name: str
    image_count: int
    run_api: Callable[[], object]
    make_arguments: Callable[[], list[object]]

    def run_command(self) -> None:
        run_python("-m", "keras_vlad", *self.make_arguments())


def create_operations(
    model: Encoder, image_directory: Path, scratch: Path, args: argparse.Namespace
) -> Iterator[Operation]:
    paths, output_ids = list_images(image_directory), count()
    face_options = {"detector": args.detector} if args.detector else {}
    face_flags = ["--detector", args.detector] if args.detector else []

    def make_output_path(suffix: str = "") -> Path:
        return scratch / f"{next(output_ids)}{suffix}"

    yield Operation(
        "`embed`",
        len(paths),
        lambda: embed_folder(model, image_directory, make_output_path(".npy"), **face_options),
        lambda: ["embed", model.path, image_directory, "--out", make_output_path(".npy"), *face_flags],
    )
    yield Operation(
        "`index`",
        len(paths),
        lambda: Index.build(model, image_directory, make_output_path(), **face_options),
        lambda: ["index", model.path, image_directory, "--out", make_output_path(), *face_flags],
    )
    index_directory = make_output_path()
    index = Index.build(model, image_directory, index_directory, **face_options)
    yield Operation(
        "`search`", len(paths), lambda: index.search_all(paths), lambda: ["search", index_directory, *paths]
    )
    if not face_options and len(paths) > 30:
        yield Operation(
            "`loops`",
            len(paths),
            lambda: find_loops(model, image_directory),
            lambda: ["loops", model.path, image_directory],
        )
    if len(paths) < args.many:
        return
    first, last = paths[0], paths[-1]
    yield Operation(
        "`search`", 1, lambda: index.search_all([first]), lambda: ["search", index_directory, first]
    )
    yield Operation(
        "`compare`",
        2,
        lambda: compare(model, first, last, **face_options),
        lambda: ["compare", model.path, first, last, *face_flags],
    )
    if args.video:
        yield Operation(
            "`search` in a video",
            len(frames_of(args.video, 0.2)),
            lambda: index.search_all(args.video, every=0.2),
            lambda: ["search", index_directory, args.video, "--every", 0.2],
        )


def time_network(model: Encoder) -> float:
    """Returns the seconds that an open onnxruntime session takes for one preprocessed image."""
    resize_rule, session = model.info.resize, open_session(model.path)
    batch = make_synthetic_images(1, resize_rule.height, resize_rule.width)
    inputs = [batch[None], np.ones((1, 1), np.float32)] if model.info.takes == "images" else [batch]
    timings = time_interleaved({"network": lambda: run_session(session, ["descriptor"], *inputs)}, rounds=9)
    return timings["network"]


def measure_operations(args: argparse.Namespace, scratch: Path) -> Iterator[list[object]]:
    model, paths = Encoder(args.model), list_images(args.images)
    args.many = min(args.many, len(paths))
    network_seconds = time_network(model)
    for subset_size in sorted({args.few, args.many}):
        subset_directory = scratch / f"{subset_size} images"
        for path in paths[:subset_size]:
            destination = subset_directory / path.relative_to(args.images)
            destination.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, destination)
        for operation in create_operations(
            model, subset_directory, Path(tempfile.mkdtemp(dir=scratch)), args
        ):
            operation.run_api()
            contenders = {"api": operation.run_api, "command": operation.run_command}
            timings = time_interleaved(contenders, rounds=args.rounds, warmups=0)
            seconds = [*timings.values(), network_seconds * operation.image_count]
            yield [operation.name, operation.image_count, *map(format_duration, seconds)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("images", type=Path)
    parser.add_argument("--detector", type=Path, help="a YuNet file, for a face model")
    parser.add_argument("--video", type=Path, help="a query video, sampled at five frames per second")
    parser.add_argument("--few", type=int, default=8, help="size of the small subset")
    parser.add_argument("--many", type=int, default=200, help="size of the large subset")
    parser.add_argument("--rounds", type=int, default=1)
    args = parser.parse_args()
    print(f"{describe_machine()}\n")
    with tempfile.TemporaryDirectory() as scratch:
        header = ["Operation", "Images", "Python", "Command", "Network in onnxruntime"]
        print_table(header, measure_operations(args, Path(scratch)))


if __name__ == "__main__":
    main()
