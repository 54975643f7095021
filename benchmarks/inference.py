"""CPU inference against PyTorch, onnxruntime and OpenVINO. Ratios are to the run's fastest float32 peer.

python -m benchmarks.inference --photos DIR    each preset: one image after a pause, then a list of images
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import exports, peers
from benchmarks.timing import describe_machine, format_duration, print_table, time_interleaved
from keras_vlad import Encoder
from keras_vlad.cli.options import parse_image_size
from keras_vlad.core.log import log_info
from keras_vlad.media.batches import CPU_COUNT
from keras_vlad.runtime.probes import make_synthetic_images

PLACE_BACKBONES = "dinov2_small", "dinov2_base", "resnet50", "resnet18", "vgg16", "alexnet", "mobilenetv3"
FACE_BACKBONES = "resnet18", "resnet50", "senet50"
PRESETS = [f"netvlad_{name}" for name in PLACE_BACKBONES] + [f"ghostvlad_{name}" for name in FACE_BACKBONES]
INTERFACES = ["keras", "saved_model", "portable", "cpu", "search", "int8"]
"""`search` is the `cpu` export as an index runs it."""

SET_SIZE, LIST_SIZE = 16, 4 * CPU_COUNT
PAUSE_SECONDS = 0.1  # Every contender starts with its threads asleep, as between a camera's frames.

Contenders = dict[str, Callable[[], object]]


def warm_up_encoder(encoder: Encoder, images: np.ndarray) -> Callable[[], object]:
    """Returns a function that runs `encoder` on `images`, after enough calls to reach its steady state."""
    is_set_model = encoder.info.takes == "images"
    run = partial(encoder.embed_sets, [images]) if is_set_model else partial(encoder.run, images)
    for _ in range(3 + (32 * CPU_COUNT // len(images) if len(images) > 1 else 0)):
        run()
    return run


def create_contenders(
    name: str, images: np.ndarray, is_set_model: bool, args: argparse.Namespace
) -> Contenders:
    """Returns a function that embeds `images` for each of `args.interfaces` that can be exported."""
    contenders: Contenders = {}
    inputs = (images[None], np.ones((1, len(images)), np.float32)) if is_set_model else (images,)
    for interface in args.interfaces:
        variant = "cpu" if interface == "search" else interface
        if interface == "keras":
            model = exports.load_model(name)
            contenders[interface] = partial(model.predict_on_batch, inputs if is_set_model else images)
        elif interface == "saved_model":
            contenders[interface] = partial(load_saved_model(name, args.cache_directory), *inputs)
        elif path := exports.export_model(name, variant, args.cache_directory, args.calibration_images):
            encoder = Encoder(path)
            if interface == "search":
                encoder = encoder.to_search_precision()
            contenders[interface] = warm_up_encoder(encoder, images)
    return contenders


def load_saved_model(name: str, cache_directory: Path) -> Callable:
    import tensorflow as tf

    from keras_vlad.export import to_saved_model

    path = cache_directory / Path(name).stem / "saved"
    to_saved_model(exports.load_model(name), path)
    saved_model = tf.saved_model.load(str(path))
    return lambda *inputs: saved_model.serve(*inputs)  # The closure keeps the model's variables alive.


def compare_with_peers(
    contenders: Contenders, runners: dict[str, peers.Runner], images: np.ndarray, args: argparse.Namespace
) -> list[str]:
    """Returns table cells: the fastest peer of each precision, then each interface's time and speedup."""
    peer_contenders: Contenders = {name: partial(runner, images) for name, runner in runners.items()}
    rounds, warmups = (args.rounds, 2) if len(images) == 1 else (args.rounds // 3 + 1, 1)
    totals = time_interleaved(
        contenders | peer_contenders, rounds=rounds, warmups=warmups, pause=PAUSE_SECONDS
    )
    seconds = {name: total / len(images) for name, total in totals.items()}
    log_info("; ".join(f"{name}: {format_duration(latency)}" for name, latency in seconds.items()))

    def find_fastest_peer(precision: str) -> str:
        names = [name for name in runners if name.startswith(precision)]
        return min(names, key=seconds.__getitem__)

    fastest = [find_fastest_peer(precision) for precision in ("float32", "bfloat16", "int8")]
    cells = [f"{format_duration(seconds[name])} ({name.split(', ')[1]})" for name in fastest]
    for name in args.interfaces:
        if name in contenders:
            cells.append(f"{format_duration(seconds[name])}, {seconds[fastest[0]] / seconds[name]:.2f}x")
        else:
            cells.append("")
    return cells


def measure_models(args: argparse.Namespace) -> Iterator[list[str]]:
    for name in args.models:
        info = Encoder(exports.export_model(name, "cpu", args.cache_directory)).info
        is_set_model = info.takes == "images"
        sizes = args.sizes if args.sizes and not is_set_model else [(info.resize.height, info.resize.width)]
        for size in sizes:
            for image_count in [SET_SIZE] if is_set_model else args.batches:
                images = make_synthetic_images(image_count, *size)
                stream_count = CPU_COUNT if image_count > 1 else 1
                shape = (image_count // stream_count if is_set_model else 1, *size)
                runners = peers.create_torch_runners(info.name, size, compiled=args.compile)
                runners |= peers.create_exported_runners(
                    info.name, shape, args.cache_directory / "peers", stream_count=stream_count
                )
                contenders = create_contenders(name, images, is_set_model, args)
                cells = compare_with_peers(contenders, runners, images, args)
                yield [info.name, f"{image_count} x {size[0]}x{size[1]}", *cells]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    exports.add_arguments(parser, PRESETS)
    parser.add_argument("--interfaces", nargs="+", default=["cpu", "search", "int8"], choices=INTERFACES)
    parser.add_argument(
        "--sizes", nargs="+", type=parse_image_size, help="such as 480x640; default: the preset's"
    )
    parser.add_argument("--batches", nargs="+", type=int, default=[1, LIST_SIZE])
    parser.add_argument("--rounds", type=int, default=9, help="for one image; a list gets about a third")
    parser.add_argument("--compile", action="store_true", help="add torch.compile, which takes minutes")
    args = parser.parse_args()
    print(f"{describe_machine()}, per image\n")
    header = ["Model", "Images", "Peer, float32", "Peer, 16 bits", "Peer, int8", *args.interfaces]
    print_table(header, measure_models(args))


if __name__ == "__main__":
    main()
