"""A face model's identification accuracy, impostor rejection, and pooling of degraded faces.

    python -m benchmarks.face_accuracy DATA MODEL

DATA contains `faces/val_uncropped`, `faces/val_templates` and `models`. MODEL is a face model file.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.faces import DETECTOR_PATH
from benchmarks.timing import print_table
from keras_vlad import data
from keras_vlad.data.item import Item
from keras_vlad.faces import Detector, FaceResult, find_faces
from keras_vlad.faces.impostor_threshold import estimate_impostor_threshold
from keras_vlad.metrics.verification import compute_tar_at_far
from keras_vlad.model_loader import open_model
from keras_vlad.numerics.normalization import l2_normalize
from keras_vlad.runtime.embedder import Embedder

SPLIT_COUNT = 40
FALSE_ACCEPT_RATE = 1e-4


def get_central_descriptor(result: FaceResult) -> np.ndarray:
    """Returns the descriptor of the face that LFW labels: the one at the center of the 250-pixel image."""
    boxes = np.array([face.item.box for face in result.faces])
    centers = boxes[:, :2] + boxes[:, 2:] / 2
    return result.faces[np.linalg.norm(centers - 125, axis=1).argmin()].descriptor


def measure_identification(model: Embedder, detector: Detector, directory: Path) -> Iterator[tuple[str, str]]:
    """Enrolls each person's first two images, and uses the next two as probes."""
    people = {person.name: sorted(person.iterdir()) for person in sorted(directory.iterdir())}
    enrolled = [Item(str(path), person=name) for name, paths in people.items() for path in paths[:2]]
    faces = [face for result in find_faces(model, detector, enrolled) for face in result.faces]
    gallery = np.array([face.descriptor for face in faces])
    gallery_names = np.array([face.item.person for face in faces])
    probe_paths = [path for paths in people.values() for path in paths[2:4]]
    probes = np.array([get_central_descriptor(result) for result in find_faces(model, detector, probe_paths)])
    probe_names = np.array([path.parent.name for path in probe_paths])
    scores = probes @ gallery.T

    def accept_probes(gallery_mask: np.ndarray) -> np.ndarray:
        names = gallery_names[gallery_mask].tolist()
        threshold = estimate_impostor_threshold(
            model.info.threshold, gallery[gallery_mask], names, len(names)
        )
        return scores[:, gallery_mask].max(axis=1) > threshold

    is_correct = gallery_names[scores.argmax(axis=1)] == probe_names
    is_accepted = accept_probes(np.ones(len(gallery), bool))
    yield "Rank-1 accuracy", f"{is_correct.mean():.1%}"
    yield "Correct at rank 1 and accepted", f"{(is_correct & is_accepted).mean():.1%}"
    error_rates = []
    for seed in range(SPLIT_COUNT):
        enrolled_names = np.random.default_rng(seed).permutation(list(people))[: len(people) // 2]
        is_accepted = accept_probes(np.isin(gallery_names, enrolled_names))
        is_enrolled = np.isin(probe_names, enrolled_names)
        error_rates.append((is_accepted[~is_enrolled].mean(), 1 - is_accepted[is_enrolled].mean()))
    labels = "impostors accepted", "enrolled people rejected"
    for label, rates in zip(labels, np.transpose(error_rates), strict=True):
        yield (
            f"Half enrolled: {label}",
            f"{rates.mean():.1%} (worst of {SPLIT_COUNT} splits: {rates.max():.1%})",
        )


def measure_pooling(model: Embedder, directory: Path) -> Iterator[tuple[str, str]]:
    """Compares pooling methods on templates of two sharp faces followed by three degraded ones."""
    templates = data.templates(directory)
    results = model.stream_outputs([image for members in templates.sets for image in members], ["vector"])
    vectors = np.array([result.outputs["vector"] for result in results]).reshape(len(templates), 5, -1)
    poolings = {
        "mean": lambda x: l2_normalize(l2_normalize(x).sum(axis=1)),
        "weighted by norm": lambda x: l2_normalize(x.sum(axis=1)),
        "GhostVLAD": lambda x: model.run_set(x, np.ones(x.shape[:2], np.float32))["descriptor"],
    }

    def compute_tar(descriptors: np.ndarray) -> float:
        rates = compute_tar_at_far(descriptors, templates.pairs, templates.is_genuine, [FALSE_ACCEPT_RATE])
        return rates[FALSE_ACCEPT_RATE]

    for name, pool in poolings.items():
        two_sharp, one_sharp = compute_tar(pool(vectors)), compute_tar(pool(vectors[:, 1:]))
        yield f"TAR at FAR 1e-4, {name}", f"{two_sharp:.1%} (with one sharp face: {one_sharp:.1%})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("model", type=Path)
    args = parser.parse_args()
    model, detector = open_model(args.model), Detector(args.data / DETECTOR_PATH)
    rows = [
        *measure_identification(model, detector, args.data / "faces/val_uncropped"),
        *measure_pooling(model, args.data / "faces/val_templates"),
    ]
    print_table(["Measure", "Result"], rows)


if __name__ == "__main__":
    main()
