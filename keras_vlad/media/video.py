"""Video timelines and frame sampling.

PyAV is imported only when a video is opened, which keeps it out of the startup time of an image search.
"""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from keras_vlad.core.atomic_write import StrPath
from keras_vlad.core.errors import ImageError, InputError
from keras_vlad.core.limits import VIDEO_FRAMES, VIDEO_PIXELS, VIDEO_SECONDS, check_limit
from keras_vlad.core.log import log_warning

if TYPE_CHECKING:
    from av import Packet
    from av.container import InputContainer
    from av.video.stream import VideoStream

VIDEO_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".webm", ".avi", ".wmv", ".flv", ".ogv", ".mxf", ".mpg"),
    *(".mpeg", ".ts", ".mts", ".m2ts", ".h264", ".264", ".h265", ".265", ".hevc", ".mjpeg", ".mjpg", ".y4m"),
)
DEFAULT_SAMPLE_INTERVAL = 0.5
"""The default number of seconds between sampled frames: a step on foot, or 7 m at 50 km/h."""

# Playlist formats are excluded, so a video cannot make FFmpeg open other files or the network.
_FORMATS = "mov,matroska,avi,asf,flv,ogg,mxf,mpeg,mpegts,mpegvideo,m4v,h264,hevc,mjpeg,jpeg_pipe,yuv4mpegpipe"
_TIME_TOLERANCE = 1e-3  # In seconds. Matroska stores timestamps in milliseconds.

DECODER_OPTIONS = {"max_pixels": str(VIDEO_PIXELS.maximum * 21 // 20)}
"""Makes FFmpeg reject an oversized frame before allocating it. It counts row padding, hence the 5% margin."""


@dataclass(frozen=True, slots=True)
class Frame:
    """The frame of the video `path` at `time` seconds. It is accepted wherever an image is."""

    path: StrPath
    time: float

    def __str__(self) -> str:
        return f"{os.fspath(self.path)} at {self.time:.2f} s"

    def is_at_or_after(self, other: object) -> bool:
        """Returns whether `other` is a frame of the same video and is not later than this one."""
        return isinstance(other, Frame) and other.path == self.path and other.time <= self.time


@dataclass(frozen=True)
class Timeline:
    """The timing of a video's frames, read from its packets without decoding.

    Args:
        times: The display time of each frame in seconds, ascending.
        timestamps: The presentation timestamp (PTS) of each frame, or `None` if frames can only be counted.
        keyframes: `(keyframe_count, 2)`: the PTS and the decoding timestamp (DTS) of each keyframe.
        duration: The end of the last frame, in seconds.
        recording_start: The Unix time at which recording began by the camera's clock, if the file states it.
        is_truncated: Whether the file ends prematurely.
    """

    times: np.ndarray
    timestamps: np.ndarray | None
    keyframes: np.ndarray
    duration: float
    recording_start: float | None
    is_truncated: bool

    def find_frame_index(self, time: float) -> int | None:
        """Returns the index of the frame displayed at `time`, or `None` outside the video."""
        if not 0 <= time <= self.duration + _TIME_TOLERANCE:
            return None
        return max(0, int(self.times.searchsorted(time + _TIME_TOLERANCE / 2)) - 1)


def is_video(path: object) -> bool:
    """Returns whether `path` is a path with a video suffix."""
    return isinstance(path, str | os.PathLike) and os.fspath(path).lower().endswith(VIDEO_SUFFIXES)


def frames_of(video: StrPath, every: float | None = None) -> list[Frame]:
    """Samples a video at a fixed interval. No frame is decoded, so the list holds no pixels.

    Args:
        video: The path of the video.
        every: The interval in seconds. Defaults to 0.5; 0 selects every frame.

    Raises:
        ImageError: The file is unreadable or has no video stream.
    """
    every = DEFAULT_SAMPLE_INTERVAL if every is None else every
    if not 0 <= every < math.inf:
        raise InputError(f"`every` (--every) must be finite and at least 0 seconds. Received: every={every}")
    timeline = read_timeline(video)
    times = timeline.times
    if timeline.is_truncated:
        log_warning(f"{video} is truncated. Using its first {timeline.duration:.1f} seconds.")
    if every > _TIME_TOLERANCE:
        times = times[np.unique((times - times[0] + _TIME_TOLERANCE) // every, return_index=True)[1]]
    return [Frame(video, time) for time in times.tolist()]


@contextmanager
def open_video(path: StrPath, *, headers_only: bool = False) -> Iterator[tuple[InputContainer, VideoStream]]:
    """Yields the container and its first video stream. FFmpeg errors in the context become `ImageError`.

    FFmpeg decodes frames while it probes a file. `headers_only` prevents that, and leaves some of the stream
    parameters unknown.
    """
    import av

    container_options, decoder_options = {"format_whitelist": _FORMATS}, DECODER_OPTIONS
    if headers_only:  # Raw MJPEG has no container header, and its decoder can stop after the frame header.
        container_options["codec_whitelist"], decoder_options = "mjpeg", {"skip_frame": "all"}
    try:
        name = str(Path(path).absolute())  # FFmpeg would parse "12:30.mp4" as a URL.
        with av.open(name, options=decoder_options, container_options=container_options) as container:
            cover = av.stream.Disposition.attached_pic
            streams = [stream for stream in container.streams.video if not stream.disposition & cover]
            if not streams:
                raise ImageError(f"{path} has no video stream, only audio or other data.")
            if streams[0].codec_context is None:
                raise ImageError(f"{path} uses an unsupported codec. Convert it to H.264.")
            check_frame_size(path, streams[0])
            streams[0].codec_context.options = dict(DECODER_OPTIONS)
            yield container, streams[0]
    except OSError as error:
        raise ImageError(f"Cannot read {path}: {error.strerror}.") from error
    except av.FFmpegError as error:
        raise ImageError(
            f"{path} is not a video, or is truncated or damaged so that no frame can be read. "
            "An MP4 or MOV file needs the index (moov atom) that a camera writes when it stops recording."
        ) from error


def check_frame_size(path: StrPath, stream: VideoStream) -> None:
    """Checks the decoder's current frame size, after the sample aspect ratio has widened it."""
    width, height = stream.codec_context.width, stream.codec_context.height
    display_width = round(width * max(1, stream.sample_aspect_ratio or 1))
    check_limit(f"{path} ({display_width}x{height})", display_width * height, VIDEO_PIXELS)


def is_truncated(container: InputContainer, packet: Packet) -> bool:
    """Returns whether the file ends within `packet`. MPEG-TS also flags valid packets at a splice."""
    return packet.is_corrupt and container.format.name != "mpegts"


def read_timeline(path: StrPath) -> Timeline:
    """Returns the timeline of a video, cached until the file changes."""
    try:
        status = Path(path).stat()
    except OSError as error:
        raise ImageError(f"Cannot read {path}: {error.strerror}.") from error
    return _scan_timeline(os.fspath(path), (status.st_ino, status.st_size, status.st_mtime_ns))


@lru_cache(maxsize=256)
def _scan_timeline(path: str, file_signature: object) -> Timeline:
    with open_video(path, headers_only=True) as (container, stream):
        if "mov" in container.format.name:  # AVI's frame count includes empty frames, and others state none.
            check_limit(path, stream.frames, VIDEO_FRAMES)
    with open_video(path) as (container, stream):
        packets, truncated = _list_packets(container, stream)
        check_limit(path, len(packets), VIDEO_FRAMES)
        pts, dts, durations, is_keyframe, is_discarded = packets.T
        if not (is_discarded == 0).any():
            raise ImageError(f"{path} is empty, or truncated before its first frame.")
        frame_duration = float(1 / (stream.guessed_rate or stream.average_rate or 25))
        first_keyframe = is_keyframe.argmax()  # Earlier frames may reference frames that are missing.
        keyframes = packets[is_keyframe == 1, :2]
        # Raw streams have no PTS, AVI has none for reordered frames, and concatenated files restart theirs.
        is_reordered = container.format.name == "avi" and stream.codec_context.has_b_frames
        times: np.ndarray
        if is_reordered or np.isnan(pts).any() or not len(keyframes) or (np.diff(dts) < 0).any():
            timestamps, times = None, np.arange(len(packets) - first_keyframe) * frame_duration
        else:
            timestamps = np.unique(pts[(is_discarded == 0) & (pts >= pts[first_keyframe])]).astype(np.int64)
            times = timestamps * float(stream.time_base)
            times -= min(times[0], (container.start_time or 0) / 1e6)
        check_limit(path, math.ceil(times[-1]), VIDEO_SECONDS)
        duration = times[-1] + (durations[-1] * float(stream.time_base) or frame_duration)
        recording_start = _parse_recording_start(container.metadata)
        return Timeline(times.round(6), timestamps, keyframes, duration, recording_start, truncated)


def _list_packets(container: InputContainer, stream: VideoStream) -> tuple[np.ndarray, bool]:
    """Returns (PTS, DTS, duration, is_keyframe, is_discard) per complete packet, and the truncation flag."""
    import av

    end, truncated = 0.0, False

    def iterate_packets() -> Iterator[tuple[int | None, ...]]:
        nonlocal end, truncated
        try:
            for packet in filter(lambda packet: packet.size, container.demux()):
                truncated = is_truncated(container, packet)
                end = max(end, ((packet.pts or 0) + (packet.duration or 0)) * float(packet.time_base))
                if packet.stream_index == stream.index and not truncated:
                    yield packet.pts, packet.dts, packet.duration or 0, packet.is_keyframe, packet.is_discard
        except av.FFmpegError:
            truncated = True

    packets = np.fromiter(islice(iterate_packets(), VIDEO_FRAMES.maximum + 1), np.dtype((float, 5)))
    if container.format.name == "mpegts":  # It declares no duration, but has fixed-size packets.
        return packets, all((container.size or 0) % block for block in (188, 192, 204))
    declared_duration = container.duration_estimation_method == "stream" and (container.duration or 0) / 1e6
    if container.format.name == "avi":  # FFmpeg fits the duration to the file size, not the frame count.
        declared_duration = stream.frames * float(stream.time_base)
    return packets, truncated or end < declared_duration - 0.25


def _parse_recording_start(metadata: dict[str, str]) -> float | None:
    tags = {name.lower(): value for name, value in metadata.items()}
    try:
        start = datetime.fromisoformat(tags.get("com.apple.quicktime.creationdate") or tags["creation_time"])
    except KeyError, ValueError:
        return None
    return start.replace(tzinfo=start.tzinfo or UTC).timestamp() if start.year > 1970 else None
