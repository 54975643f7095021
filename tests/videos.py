"""Writing small videos and GPX tracks."""

from datetime import UTC, datetime, timedelta
from fractions import Fraction

import av
import numpy as np

NOON = datetime(2026, 5, 1, 12, tzinfo=UTC)


def write_video(path, images, *, rate=10, times=None, codec="libx264", prepare=None, tags=None, **options):
    """Encodes uint8 RGB `images`. `times` are in seconds, and `prepare` may change the stream first."""
    path.parent.mkdir(parents=True, exist_ok=True)
    settings = {"libx264": {"crf": "16"}, "libx265": {"x265-params": "log-level=none"}}.get(codec, {})
    with av.open(str(path), "w", options=options) as file:
        file.metadata.update(tags or {})
        stream = file.add_stream(codec, rate, options={"g": "12", **settings})
        context = stream.codec_context
        context.height, context.width = images[0].shape[:2]
        context.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        context.bit_rate, context.thread_count = 2_000_000, 1
        context.time_base = Fraction(1, rate if times is None else 1000)
        if prepare:
            prepare(stream)
        for number, image in enumerate(images):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(image))
            frame.pts = number if times is None else round(1000 * times[number])
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return path


def make_numbered_frames(count):
    """Returns frames whose eight stripes encode the frame number in binary."""
    bits = np.unpackbits(np.arange(count, dtype=np.uint8)[:, None], axis=1).repeat(8, axis=1)
    return np.broadcast_to((100 + 40 * bits)[:, None, :, None], (count, 48, 64, 3))


def read_frame_number(image):
    return int(np.packbits(image.reshape(len(image), 8, -1).mean(axis=(0, 2)) > 120)[0])


def write_track(path, *segments, start=NOON):
    """Each segment is a list of (seconds after `start`, latitude, longitude)."""
    point = '<trkpt lat="{1}" lon="{2}"><time>{0:%Y-%m-%dT%H:%M:%S.%f%z}</time></trkpt>'
    body = "</trkseg><trkseg>".join(
        "".join(point.format(start + timedelta(seconds=time), *fix) for time, *fix in segment)
        for segment in segments
    )
    path.write_text(f'<?xml version="1.0"?><gpx version="1.1"><trk><trkseg>{body}</trkseg></trk></gpx>')
    return path
