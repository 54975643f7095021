"""Video throughput against OpenCV and PyTorch, live camera latency, and memory on a long video.

python -m benchmarks.video VIDEO                   file to descriptors, and a camera against a large map
    --model netvlad_mobilenetv3                    a preset, or a .onnx file that was exported from one
    --minutes 60                                   instead: peak memory of `index` and `search`
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import av
import cv2
import numpy as np

from benchmarks.timing import describe_machine, format_duration, print_table, time_interleaved
from keras_vlad import Follower, Index, frames_of
from keras_vlad.media.video_decoding import decode_frames
from keras_vlad.model_loader import open_for_inference
from keras_vlad.runtime.embedder import Embedder

MAP_SIZE = 10_000
WARMUP_FRAMES = 10


def embed_with_opencv(runner: Callable, video: Path, size: tuple[int, int], times: list[float]) -> np.ndarray:
    """Runs the conventional OpenCV loop. Frames that are not sampled are grabbed but not converted."""
    capture, descriptors, frame_index = cv2.VideoCapture(str(video)), [], 0
    frame_rate = capture.get(cv2.CAP_PROP_FPS)
    sampled_indices = {round((timestamp - times[0]) * frame_rate) for timestamp in times}
    while capture.grab():
        if frame_index in sampled_indices:
            resized = cv2.resize(capture.retrieve()[1], size[::-1])
            descriptors.append(runner(cv2.cvtColor(resized, cv2.COLOR_BGR2RGB)[None]))
        frame_index += 1
    return np.concatenate(descriptors)


def measure_embedding(model: Embedder, video: Path, rounds: int) -> Iterator[list[str]]:
    from benchmarks import peers

    def embed_video(interval: float) -> np.ndarray:
        return model.embed(frames_of(video, interval))

    size = next(decode_frames(frames_of(video))).to_array(model.info.resize).shape[:2]
    runners = peers.create_torch_runners(model.info.name, size)
    for interval in (0, 0.5):
        times = [frame.time for frame in frames_of(video, interval)]
        contenders = {"keras-vlad": partial(embed_video, interval)}
        contenders |= {
            name: partial(embed_with_opencv, runner, video, size, times) for name, runner in runners.items()
        }
        timings = time_interleaved(contenders, rounds=rounds)
        seconds = timings.pop("keras-vlad")
        yield [
            f"{len(times)}, every {interval} s" if interval else f"all {len(times)}",
            format_duration(seconds),
            *(f"{format_duration(peer)} ({name}): {peer / seconds:.2f}x" for name, peer in timings.items()),
        ]


def measure_live_camera(model: Embedder, video: Path, scratch: Path) -> Iterator[list[str]]:
    """The map repeats the video's frames, which costs as much to search as distinct frames would."""
    index = Index(model)
    features = index.describe(frames_of(video, 0.2))
    index.add(list(islice(cycle(features), MAP_SIZE)), [str(entry_id) for entry_id in range(MAP_SIZE)])
    index.save(scratch / "map")
    follower, latencies = Follower(Index.open(scratch / "map")), []
    for frame in decode_frames(frames_of(video, 0)[:150]):
        pixels = frame.to_array()
        start = time.perf_counter()
        follower.search(pixels)
        latencies.append(time.perf_counter() - start)
    mean, p95 = np.mean(latencies[WARMUP_FRAMES:]), np.quantile(latencies[WARMUP_FRAMES:], 0.95)
    yield [
        f"{pixels.shape[1]}x{pixels.shape[0]}",
        format_duration(mean),
        format_duration(p95),
        f"{1 / mean:.0f}",
    ]


def write_long_video(video: Path, output_path: Path, minutes: float) -> None:
    """Loops `video` at 320x180. It is encoded once, and its packets are repeated."""
    with av.open(video) as source, av.open(output_path, "w") as output:
        stream = output.add_stream("libx264", 30, width=320, height=180)
        packets = []
        for frame in islice(source.decode(video=0), 300):
            pixels = frame.to_ndarray(width=320, height=180, format="rgb24")
            packets += stream.encode(av.VideoFrame.from_ndarray(pixels))
        packets += stream.encode()
        for offset in range(0, round(minutes * 60 * 30), len(packets)):
            for packet in packets:
                copy = av.Packet(bytes(packet))
                copy.pts, copy.dts = packet.pts + offset, packet.dts + offset
                copy.is_keyframe = packet.is_keyframe
                copy.stream, copy.time_base = stream, packet.time_base
                output.mux(copy)


def measure_command_memory(*arguments: object) -> str:
    """Runs `keras-vlad` with `arguments`, and returns its formatted peak memory."""
    command = [sys.executable, "-m", "keras_vlad", *map(str, arguments)]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    assert status == 0, command
    return f"{usage.ru_maxrss / 1000:.0f} MB"


def measure_memory(model: Embedder, video: Path, scratch: Path, max_minutes: float) -> Iterator[list[str]]:
    model_path, min_minutes = scratch / "model.onnx", max_minutes / 10
    model_path.write_bytes(model.to_bytes())
    for minutes in (min_minutes, max_minutes):
        long_video = scratch / f"{minutes}.mp4"
        write_long_video(video, long_video, minutes)
        yield [
            f"{minutes:g}",
            measure_command_memory("index", model_path, long_video, "--out", scratch / f"map{minutes}"),
            measure_command_memory("search", scratch / f"map{min_minutes}", long_video, "--json"),
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("video", type=Path)
    parser.add_argument("--model", default="netvlad_mobilenetv3")
    parser.add_argument("--minutes", type=float)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    model = open_for_inference(args.model)
    print(f"{describe_machine()}; {model.info}\n")
    with tempfile.TemporaryDirectory() as scratch:
        if args.minutes:
            rows = measure_memory(model, args.video, Path(scratch), args.minutes)
            print_table(["Minutes", "index", "search"], rows)
            return
        header = ["Camera", "Mean latency", "95th percentile", "Frames per second"]
        print_table(header, measure_live_camera(model, args.video, Path(scratch)))
        print()
        header = ["Frames", "keras-vlad", "OpenCV and PyTorch", "The same in 16 bits"]
        print_table(header, measure_embedding(model, args.video, args.rounds))


if __name__ == "__main__":
    main()
