"""Face tracking in video. A track bridges short gaps, and ends at a shot boundary."""

from collections import deque
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace

import numpy as np
from PIL import Image

from keras_vlad.core.errors import ImageError
from keras_vlad.core.log import log_warning
from keras_vlad.core.progress import create_progress_bar
from keras_vlad.data.item import Item
from keras_vlad.faces.face import Face, FaceCrop, FaceRecognizer, Track
from keras_vlad.faces.parallel import THREAD_COUNT, map_with_prefetch
from keras_vlad.faces.shot_detection import THUMBNAIL, ShotDetector
from keras_vlad.faces.yunet import compute_iou
from keras_vlad.media.video import Frame, frames_of, read_timeline
from keras_vlad.numerics.normalization import l2_normalize

DEFAULT_SAMPLE_INTERVAL = 0.2  # Seconds between the frames on which detection runs.
MAX_TRACK_FRAMES = 32  # A track pools at most this many evenly spaced frames.
_MAX_GAP_SECONDS = 1.5  # A track ends after this long without a detection.
_MIN_SINGLE_FRAME_SCORE = 0.85  # A track with only one detection needs this score.


def track_faces(recognizer: FaceRecognizer, video: Item, every: float | None = None) -> list[Face]:
    """Returns the tracks in `video` by start time. Memory grows with their number, but not their length."""
    every = DEFAULT_SAMPLE_INTERVAL if every is None else every

    def crop_faces(sample: tuple[int, float, Image.Image]) -> tuple[int, float, list[FaceCrop]]:
        shot_id, time, image = sample
        return shot_id, time, recognizer.crop_frame_faces(replace(video, time=time), image)

    faces: list[Face] = []
    active: list[_Tracklet] = []
    last_shot_id, max_gap = 0, every + _MAX_GAP_SECONDS
    for shot_id, time, crops in map_with_prefetch(crop_faces, _sample_frames(video, every), THREAD_COUNT):
        if not crops:
            continue
        ended = [tracklet for tracklet in active if shot_id != last_shot_id or time - tracklet.end > max_gap]
        faces += [tracklet.to_face(recognizer) for tracklet in ended if tracklet.is_confirmed]
        active, last_shot_id = [tracklet for tracklet in active if tracklet not in ended], shot_id
        _associate_faces(active, crops, recognizer.compute_vectors(crops), recognizer.threshold)
    faces += [tracklet.to_face(recognizer) for tracklet in active if tracklet.is_confirmed]
    return sorted(faces, key=lambda face: (face.members[0].time, face.members[0].box or ()))


class _Tracklet:
    """The state of a track that has not ended."""

    def __init__(self) -> None:
        self._samples: list[tuple[Item, np.ndarray]] = []
        self._detection_count, self._stride, self._prominence = 0, 1, 0.0
        self._recent_vectors: deque[np.ndarray] = deque(maxlen=4)

    def add_detection(self, crop: FaceCrop, vector: np.ndarray) -> None:
        if self._detection_count % self._stride == 0:
            self._samples.append((crop.item, vector.copy()))
        if len(self._samples) > MAX_TRACK_FRAMES:
            self._samples, self._stride = self._samples[::2], 2 * self._stride
        self._detection_count += 1
        self._prominence += crop.prominence
        self._recent_vectors.append(l2_normalize(vector))
        self.box, self.end = np.array(crop.detection.box), crop.item.time or 0.0
        self.is_confirmed = self._detection_count > 1 or crop.detection.score >= _MIN_SINGLE_FRAME_SCORE

    def compute_similarity(self, vectors: np.ndarray) -> np.ndarray:
        """Returns each vector's highest cosine similarity to the track's latest detections."""
        return (l2_normalize(vectors) @ np.transpose(self._recent_vectors)).max(axis=1)

    def to_face(self, recognizer: FaceRecognizer) -> Face:
        frames = tuple(item for item, _ in self._samples)
        vectors = np.stack([vector for _, vector in self._samples])
        descriptor, contributions = recognizer.pool_vectors(vectors)
        track = Track(frames[0].time or 0.0, self.end, frames, contributions)
        item = frames[contributions.argmax()]
        return Face(
            item=item, descriptor=descriptor, vectors=vectors, prominence=self._prominence, track=track
        )


def _associate_faces(
    tracklets: list[_Tracklet], crops: list[FaceCrop], vectors: np.ndarray, threshold: float
) -> None:
    """Greedily assigns each face of a frame to its best tracklet, or appends a new tracklet for it.

    A candidate pair has overlapping boxes and a weak match, or nearby boxes and a match above `threshold`.
    """
    boxes = np.reshape([crop.detection.box for crop in crops], (-1, 4))
    candidates = []
    for track_index, tracklet in enumerate(tracklets):
        iou, similarity = compute_iou(tracklet.box, boxes), tracklet.compute_similarity(vectors)
        is_near = np.abs(boxes - tracklet.box).max(axis=1) < 3 * tracklet.box[3]
        is_candidate = ((iou > 0.1) & (similarity >= 0.6 * threshold)) | (is_near & (similarity > threshold))
        for face_index in np.flatnonzero(is_candidate).tolist():
            candidates.append((iou[face_index] + similarity[face_index], face_index, track_index))
    assignments: dict[int, int] = {}
    for _, face_index, track_index in sorted(candidates, reverse=True):
        if track_index not in assignments.values():
            assignments.setdefault(face_index, track_index)
    for face_index, crop in enumerate(crops):
        if face_index not in assignments:
            tracklets.append(_Tracklet())
        tracklets[assignments.get(face_index, -1)].add_detection(crop, vectors[face_index])


def _sample_frames(video: Item, every: float) -> Iterator[tuple[int, float, Image.Image]]:
    """Yields the shot ID, time and image of each sampled frame, and of the first frame of each shot."""
    from keras_vlad.media.video_decoding import decode_frames  # Images do not need PyAV's slow import.

    path, shots, error = str(video.path), ShotDetector(), None
    sampled_times = {frame.time for frame in frames_of(path, every)}
    frames = [Frame(path, time) for time in read_timeline(path).times.tolist()]  # Any frame can be a cut.
    results = decode_frames(frames)
    with closing(results), create_progress_bar("Tracking faces", len(frames), "frame") as progress:
        for frame, result in zip(frames, results, strict=True):
            progress.update()
            if isinstance(result, ImageError):
                error = result
            elif shots.add_frame(result.to_array(THUMBNAIL)) or frame.time in sampled_times:
                yield shots.shot_id, frame.time, Image.fromarray(result.to_array())
    if error and not shots.shot_id:
        raise error
    if error:
        log_warning(f"Some frames were skipped. {error}")
