"""Single-pass decoding of selected video frames, upright and at the model's input size."""

from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import dropwhile

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import Interpolation, VideoReformatter

from keras_vlad.core.errors import ImageError
from keras_vlad.core.limits import VIDEO_PIXELS
from keras_vlad.media.resize import ResizeRule
from keras_vlad.media.video import Frame, Timeline, check_frame_size, is_truncated, open_video, read_timeline

_INTERPOLATION = Interpolation.BILINEAR | Interpolation.FULL_CHR_H_INT | Interpolation.ACCURATE_RND
_MAX_FRAME_THREADING_PIXELS = 7680 * 4320  # Frame threading buffers one frame per thread.


@dataclass(frozen=True)
class DecodedFrame:
    """A frame in the codec's pixel format. Conversion is deferred until the output size is known."""

    _frame: av.VideoFrame
    _sample_aspect_ratio: float
    _reformatter: VideoReformatter

    def to_array(self, rule: ResizeRule | None = None) -> np.ndarray:
        """Returns upright uint8 RGB `(height, width, 3)`, resized by `rule` or else at the display size."""
        matrix = self._frame.side_data.get("DISPLAYMATRIX")
        a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist() if matrix else (1, 0, 0, 0, 1)
        is_transposed = abs(b) > abs(a)
        order = -1 if is_transposed else 1
        size = (self._frame.height, round(self._frame.width * self._sample_aspect_ratio))[::order]
        height, width = (rule.compute_size(*size) if rule else size)[::order]
        pixels = self._reformatter.reformat(
            self._frame, width, height, "rgb24", interpolation=_INTERPOLATION, threads=1
        ).to_ndarray()
        pixels, x_sign, y_sign = (pixels.swapaxes(0, 1), c, b) if is_transposed else (pixels, a, d)
        return pixels[:: -1 if y_sign < 0 else 1, :: -1 if x_sign < 0 else 1].copy()


def read_frame(frame: Frame, rule: ResizeRule | None = None) -> np.ndarray:
    """Returns the pixels of one frame, or raises `ImageError`."""
    (decoded,) = decode_frames([frame])
    if isinstance(decoded, ImageError):
        raise decoded
    return decoded.to_array(rule)


def decode_frames(frames: Sequence[Frame]) -> Generator[DecodedFrame | ImageError]:
    """Yields each decoded frame or its error. `frames` must be of one video, sorted by time."""
    pending = deque(frames)
    try:
        timeline = read_timeline(frames[0].path)
        indices = [timeline.find_frame_index(frame.time) for frame in frames]
        requested = sorted({index for index in indices if index is not None})
        with open_video(frames[0].path) as (container, stream):
            codec = stream.codec_context
            is_small = codec.width * codec.height <= _MAX_FRAME_THREADING_PIXELS
            codec.thread_type = "AUTO" if is_small and len(requested) > 1 else "SLICE"
            reformatter, current_index, decoded = VideoReformatter(), -1, None
            with closing(_decode_indexed_frames(container, stream, timeline, requested)) as indexed_frames:
                for index in indices:
                    while index is not None and current_index < index:
                        current_index, decoded = next(indexed_frames, (len(timeline.times), None))
                    frame = pending.popleft()
                    if index is None:
                        yield ImageError(f"Cannot read {frame}: the video ends at {timeline.duration:.2f} s.")
                    elif decoded is None or current_index > index + 1:  # Interlaced: may be listed twice.
                        yield ImageError(
                            f"Cannot read {frame}: the video is damaged or truncated there, or the frame "
                            f"exceeds {VIDEO_PIXELS.maximum:,} pixels."
                        )
                    else:
                        yield DecodedFrame(decoded, float(stream.sample_aspect_ratio or 1), reformatter)
    except ImageError as error:
        yield from [error] * len(pending)


def _decode_indexed_frames(
    container: InputContainer, stream: av.VideoStream, timeline: Timeline, requested: Sequence[int]
) -> Generator[tuple[int, av.VideoFrame]]:
    """Yields `(frame_index, frame)` for the `requested` indices, decoding as few others as possible."""
    if timeline.timestamps is None:
        packets = _read_packets(container, stream)
        yield from enumerate(frame for packet in packets for frame in _decode_packet(stream, packet))
        return
    codec, timestamps = stream.codec_context, timeline.timestamps[requested]
    gops = timeline.keyframes[:, 0].searchsorted(timestamps, side="right") - 1
    requested_pts, is_interlaced = set(timestamps.tolist()), codec.field_order > 1
    # Adjacent groups of pictures (GOPs) form one segment. Those without a requested frame are skipped.
    for segment in np.split(np.arange(len(gops)), np.flatnonzero(np.diff(gops) > 1) + 1):
        last_pts = -np.inf
        for packet in _seek_keyframe(container, stream, timeline.keyframes, gops[segment[0]]):
            is_requested = is_interlaced or packet is None or packet.pts in requested_pts
            codec.skip_frame = "DEFAULT" if is_requested else "NONREF"
            for frame in _decode_packet(stream, packet):
                if frame.pts is not None and frame.pts >= timestamps[segment[0]]:
                    last_pts = frame.pts
                    yield int(timeline.timestamps.searchsorted(last_pts)), frame
            if last_pts >= timestamps[segment[-1]]:
                break


def _seek_keyframe(
    container: InputContainer, stream: av.VideoStream, keyframes: np.ndarray, keyframe_index: int
) -> Iterator[av.Packet | None]:
    if keyframe_index:  # Seeking is imprecise in some containers, so this targets the previous keyframe.
        container.seek(int(np.nanmin(keyframes[keyframe_index - 1])), stream=stream)
    start_pts = keyframes[keyframe_index, 0]
    return dropwhile(
        lambda packet: packet is not None and not (packet.is_keyframe and (packet.pts or 0) >= start_pts),
        _read_packets(container, stream),
    )


def _read_packets(container: InputContainer, stream: av.VideoStream) -> Iterator[av.Packet | None]:
    """Yields the complete, readable packets, then `None`, which flushes the decoder."""
    with suppress(av.FFmpegError):
        for packet in container.demux(stream):
            if packet.size and not is_truncated(container, packet):
                yield packet
    yield None


def _decode_packet(stream: av.VideoStream, packet: av.Packet | None) -> list[av.VideoFrame]:
    try:
        frames = stream.codec_context.decode(packet)
    except av.FFmpegError:  # Later packets may still decode.
        frames = []
    check_frame_size(stream.container.name, stream)  # The resolution may change at any keyframe.
    return frames
