"""Face identification in 12-megapixel images and a video, against an OpenCV loop with the same two models.

    python -m benchmarks.faces DATA WORK

DATA contains `faces/val_uncropped`, `open_photos`, `videos/one_speaker` and `models`. The images, the video
and the exported model are generated from those once, and cached in WORK.
"""

import argparse
import json
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

import keras_vlad
from benchmarks.timing import describe_machine, format_duration, print_table, time_interleaved
from keras_vlad.faces import Detector, find_faces
from keras_vlad.faces.detector import MIN_SCORE
from keras_vlad.faces.tracking import DEFAULT_SAMPLE_INTERVAL
from keras_vlad.numerics.normalization import l2_normalize

DETECTOR_PATH = "models/face_detection_yunet_2023mar.onnx"
EMBEDDER_PATH = "models/MobileFaceNet.onnx"
IMAGE_COUNT = 12
FRAME_RATE = 25
PORTRAIT_SIDES = (1200, 700, 400, 200, 90)  # A face is nearly half as high as its portrait.

Contenders = dict[str, Callable[[], list[np.ndarray]]]


def generate_inputs(data_directory: Path, work_directory: Path) -> None:
    """Pastes one to five portraits into each upscaled, noisy scene, and concatenates five clips at 720p."""
    (work_directory / "photos").mkdir(parents=True, exist_ok=True)
    model = keras_vlad.zoo.build("ghostvlad_onnx", weights=data_directory / EMBEDDER_PATH, scaling="imagenet")
    keras_vlad.export.to_onnx(model, work_directory / "faces.onnx", target="cpu")
    people = iter(sorted((data_directory / "faces/val_uncropped").iterdir()))
    scene_paths = sorted((data_directory / "open_photos").rglob("*.jpg"))[::8][:IMAGE_COUNT]
    noise = np.random.default_rng(0).integers(-7, 8, (3000, 4000, 1), np.int16)
    gallery_paths = []
    for index, scene_path in enumerate(scene_paths):
        image, left = Image.open(scene_path).convert("RGB").resize((4000, 3000)), 200
        for side in PORTRAIT_SIDES[: 1 + index % 5]:
            gallery_path, probe_path, *_ = sorted(next(people).iterdir())
            image.paste(Image.open(probe_path).resize((side, side), Image.Resampling.BICUBIC), (left, 900))
            gallery_paths.append(str(gallery_path))
            left += side + 200
        pixels = (np.asarray(image) + noise).clip(0, 255).astype(np.uint8)
        Image.fromarray(pixels).save(work_directory / f"photos/{index}.jpg", quality=90)
    codec = cv2.VideoWriter.fourcc(*"mp4v")
    writer = cv2.VideoWriter(str(work_directory / "video.mp4"), codec, FRAME_RATE, (1280, 720))
    for clip in sorted((data_directory / "videos/one_speaker").iterdir()):
        gallery_paths.append(str(clip))
        capture = cv2.VideoCapture(str(clip))
        while (frame := capture.read()[1]) is not None:
            resized = cv2.resize(frame, (900, 720))
            writer.write(cv2.copyMakeBorder(resized, 0, 0, 190, 190, cv2.BORDER_REPLICATE))
    writer.release()
    (work_directory / "known.json").write_text(json.dumps(gallery_paths))


class OpenCVPipeline:
    """The conventional loop: read, downscale, detect, align from the full image, and embed."""

    def __init__(self, data_directory: Path) -> None:
        detector_path, embedder_path = (
            str(data_directory / DETECTOR_PATH),
            str(data_directory / EMBEDDER_PATH),
        )
        self.detector = cv2.FaceDetectorYN.create(detector_path, "", (320, 320), MIN_SCORE)
        self.aligner = cv2.FaceRecognizerSF.create(embedder_path, "")
        self.embedder = cv2.dnn.readNet(embedder_path)

    def embed_faces(self, image: np.ndarray, max_side: int) -> list[np.ndarray]:
        scale = min(1, max_side / max(image.shape))
        downscaled = cv2.resize(image, None, fx=scale, fy=scale) if scale < 1 else image
        self.detector.setInputSize(downscaled.shape[1::-1])
        _, detections = self.detector.detect(downscaled)
        descriptors = []
        for detection in () if detections is None else detections:
            rgb = self.aligner.alignCrop(image, detection / scale)[..., ::-1] / 255
            normalized = (rgb - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
            self.embedder.setInput(cv2.dnn.blobFromImage(normalized.astype(np.float32)))
            descriptors.append(l2_normalize(self.embedder.forward()[0]))
        return descriptors

    def embed_images(self, paths: list[Path], max_side: int) -> list[np.ndarray]:
        images = (cv2.imread(str(path)) for path in paths)
        return [descriptor for image in images for descriptor in self.embed_faces(image, max_side)]

    def embed_video(self, path: Path, frame_step: int) -> list[np.ndarray]:
        capture, descriptors, frame_index = cv2.VideoCapture(str(path)), [], 0
        while capture.grab():
            if frame_index % frame_step == 0:
                descriptors += self.embed_faces(capture.retrieve()[1], 1280)
            frame_index += 1
        return descriptors


def run_benchmark(data_directory: Path, work_directory: Path, rounds: int) -> None:
    gallery_list, video = work_directory / "known.json", work_directory / "video.mp4"
    if not gallery_list.exists():
        generate_inputs(data_directory, work_directory)
    model = keras_vlad.Encoder(work_directory / "faces.onnx")
    detector, opencv = Detector(data_directory / DETECTOR_PATH), OpenCVPipeline(data_directory)
    results = find_faces(model, detector, json.loads(gallery_list.read_text()))
    gallery = np.array([max(result.faces, key=lambda face: face.prominence).descriptor for result in results])

    def embed_faces(inputs: list[Path]) -> list[np.ndarray]:
        return [face.descriptor for result in find_faces(model, detector, inputs) for face in result.faces]

    def compare_contenders(label: str, contenders: Contenders) -> Iterator[tuple]:
        identified_counts = {}

        def identify_people(name: str) -> None:
            scores = np.array(contenders[name]()) @ gallery.T
            is_accepted = scores.max(axis=1) > model.info.threshold
            identified_counts[name] = len(set(scores.argmax(axis=1)[is_accepted]))

        timings = time_interleaved(
            {name: partial(identify_people, name) for name in contenders}, rounds=rounds, warmups=0
        )
        for name, seconds in timings.items():
            ratio = seconds / timings["keras-vlad"]
            yield label, name, format_duration(seconds), f"{ratio:.1f}x", identified_counts[name]

    def create_image_contenders(*face_counts: int) -> Contenders:
        indices = [index for index in range(IMAGE_COUNT) if 1 + index % 5 in face_counts]
        paths = [work_directory / f"photos/{index}.jpg" for index in indices]
        return {
            "keras-vlad": partial(embed_faces, paths),
            "OpenCV, downscaled to 1,344 pixels": partial(opencv.embed_images, paths, 1344),
            "OpenCV, downscaled to 2,688 pixels": partial(opencv.embed_images, paths, 2688),
        }

    video_contenders: Contenders = {
        "keras-vlad": partial(embed_faces, [video]),
        "OpenCV, the same frames": partial(
            opencv.embed_video, video, round(FRAME_RATE * DEFAULT_SAMPLE_INTERVAL)
        ),
        "OpenCV, every frame": partial(opencv.embed_video, video, 1),
    }
    rows = chain(
        compare_contenders(
            "8 images, 15 enrolled faces of 180 pixels or more", create_image_contenders(1, 2, 3)
        ),
        compare_contenders("4 images, 18 enrolled faces down to 40 pixels", create_image_contenders(4, 5)),
        compare_contenders("15 s of 720p, 5 enrolled people", video_contenders),
    )
    print(describe_machine())
    print_table(["Input", "Contender", "Time", "Relative to keras-vlad", "People identified"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    run_benchmark(args.data, args.work, args.rounds)


if __name__ == "__main__":
    main()
