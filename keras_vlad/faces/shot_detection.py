"""Shot boundary detection from frame thumbnails."""

from collections import deque

import numpy as np

from keras_vlad.media.resize import ResizeRule
from keras_vlad.numerics.normalization import l2_normalize

THUMBNAIL = ResizeRule("fixed", 18, 32)

# The threshold on `_compute_distance` adapts within these bounds. Unrelated frames are 1.4 apart.
_MIN_THRESHOLD, _MAX_THRESHOLD = 0.3, 0.95
_THRESHOLD_FACTOR = 2.5  # Multiplies the largest recent distance.
_NOISE_LEVEL = 4  # In gray levels.


class ShotDetector:
    """Assigns shot IDs to consecutive frames. A shot resumes after a temporary blank or partial occlusion.

    Attributes:
        shot_id: The shot of the latest frame, counted from 1.
    """

    def __init__(self) -> None:
        self.shot_id = self._shot_count = 0
        self._previous_frame = np.zeros((THUMBNAIL.height, THUMBNAIL.width, 3))
        self._recent_distances = deque([0.0], maxlen=12)
        self._interrupted_shot: tuple[int, np.ndarray] | None = None  # Its ID and its last frame.

    def add_frame(self, thumbnail: np.ndarray) -> bool:
        """Processes the next frame, resized to `THUMBNAIL`. Returns whether `shot_id` changed."""
        previous, frame = self._previous_frame, thumbnail.astype(float)
        self._previous_frame, distance = frame, _compute_distance(previous, frame)
        threshold = np.clip(_THRESHOLD_FACTOR * max(self._recent_distances), _MIN_THRESHOLD, _MAX_THRESHOLD)
        is_cut = not self.shot_id or distance > threshold
        if self.shot_id:  # A cut counts half, since it may be the start of fast motion.
            self._recent_distances.append(distance / 2 if is_cut else distance)
        if self._interrupted_shot and _compute_distance(self._interrupted_shot[1], frame) < _MIN_THRESHOLD:
            self.shot_id, self._interrupted_shot = self._interrupted_shot[0], None
            return True
        if is_cut:
            is_blank = frame.std() < _NOISE_LEVEL
            may_resume = is_blank or np.median(np.abs(frame - previous).max(axis=-1)) < _NOISE_LEVEL
            self._interrupted_shot = (self.shot_id, previous) if may_resume and self.shot_id else None
            self.shot_id = self._shot_count = self._shot_count + 1
        return bool(is_cut)


def _compute_distance(first: np.ndarray, second: np.ndarray) -> float:
    """Returns the L2 distance of two centered, normalized frames, which a flash or a fade does not change."""
    a, b = (l2_normalize((x - x.mean()).ravel()) * (x.std() > 1) for x in (first, second))
    return float(np.linalg.norm(a - b))
