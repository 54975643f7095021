"""YuNet (Wu et al. 2023): inference, decoding of boxes and landmarks, and non-maximum suppression."""

from functools import lru_cache
from pathlib import Path

import numpy as np

from keras_vlad.core.downloads import CorruptFileError
from keras_vlad.core.errors import InputError
from keras_vlad.core.limits import DETECTOR_BYTES, check_file_size
from keras_vlad.runtime.ort_session import open_session, run_session

_STRIDES = (8, 16, 32)
_OUTPUT_NAMES = [f"{head}_{stride}" for stride in _STRIDES for head in ("cls", "obj", "bbox", "kps")]
_NMS_IOU_THRESHOLD = 0.3


class YuNet:
    """A YuNet model in a single-threaded onnxruntime session. Thread-safe.

    Attributes:
        content: The ONNX file, modified if necessary to accept any image size.
    """

    def __init__(self, path: Path) -> None:
        check_file_size(path, DETECTOR_BYTES)
        try:
            self.content = path.read_bytes()
            self._session = open_session(self.content, threads=1)
        except (OSError, InputError) as error:
            raise CorruptFileError(f"The face detector {path} cannot be read as an ONNX file.") from error
        if not {output.name for output in self._session.get_outputs()} >= set(_OUTPUT_NAMES):
            raise InputError(
                f"{path} is not a YuNet face detector of 2023 or later. Pass OpenCV's "
                "face_detection_yunet_2023mar.onnx, or a newer YuNet."
            )
        if isinstance(self._session.get_inputs()[0].shape[-1], int):
            self.content = _make_input_size_dynamic(self.content)
            self._session = open_session(self.content, threads=1)

    def __call__(self, pixels: np.ndarray, min_score: float) -> np.ndarray:
        """Returns the `(faces, 15)` detections in uint8 RGB `(height, width, 3)`, by descending score.

        The columns are left, top, width and height; x and y of five landmarks; and the score.
        """
        height, width = (-(-side // 32) * 32 for side in pixels.shape[:2])
        padded_bgr = np.zeros((1, 3, height, width), np.float32)
        padded_bgr[0, ::-1, : len(pixels), : pixels.shape[1]] = pixels.transpose(2, 0, 1)
        outputs = run_session(self._session, _OUTPUT_NAMES, padded_bgr)
        class_scores, objectness, boxes, keypoints = (np.hstack(outputs[head::4])[0] for head in range(4))
        scores = np.sqrt(class_scores * objectness)
        cells = np.flatnonzero(scores >= min_score)
        cells = cells[np.argsort(-scores[cells, 0], kind="stable")]
        anchors, strides = np.hsplit(_make_anchor_grid(height, width)[cells], [2])
        sizes = np.exp(boxes[cells, 2:]) * strides
        origins = (anchors + boxes[cells, :2]) * strides - sizes / 2
        landmarks = (np.tile(anchors, 5) + keypoints[cells]) * strides
        return suppress_overlaps(np.hstack([origins, sizes, landmarks, scores[cells]]))


@lru_cache(maxsize=16)
def _make_anchor_grid(height: int, width: int) -> np.ndarray:
    """Returns the `(cells, 3)` column, row and stride of each of YuNet's output cells."""
    grids = [np.mgrid[stride : stride + 1, : height // stride, : width // stride] for stride in _STRIDES]
    return np.concatenate([grid.reshape(3, -1)[::-1].T for grid in grids])


def compute_iou(box: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Returns the intersection over union of `box` with each of `boxes`, as left, top, width and height."""
    ends = np.minimum(box[:2] + box[2:4], boxes[:, :2] + boxes[:, 2:4])
    intersection = (ends - np.maximum(box[:2], boxes[:, :2])).clip(0).prod(axis=1)
    return intersection / (box[2:4].prod() + boxes[:, 2:4].prod(axis=1) - intersection)


def suppress_overlaps(faces: np.ndarray) -> np.ndarray:
    """Applies greedy non-maximum suppression to `(n, 15)` `faces`. Earlier rows take priority."""
    selected = []
    while len(faces):
        selected.append(faces[0])
        faces = faces[1:][compute_iou(faces[0], faces[1:]) <= _NMS_IOU_THRESHOLD]
    return np.reshape(selected, (-1, 15))


def _make_input_size_dynamic(content: bytes) -> bytes:
    """Removes the 640x640 input size that OpenCV's file declares. No operator depends on it."""
    import onnx  # Slow to import, and not needed for the modified file that an index stores.

    model = onnx.load_from_string(content)
    for axis, name in zip(model.graph.input[0].type.tensor_type.shape.dim[2:], "hw", strict=True):
        axis.dim_param = name
    for output in model.graph.output:
        output.type.tensor_type.ClearField("shape")
    model.graph.ClearField("value_info")
    return model.SerializeToString()
