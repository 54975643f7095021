"""Localizes a camera against an index, frame by frame.

python examples/camera.py MAP              camera 0
python examples/camera.py MAP drive.mp4    a camera index, a video file or a stream URL
"""

import sys

import cv2

from keras_vlad import Follower, Index


def main(index_directory: str, source: str = "0") -> None:
    follower = Follower(Index.open(index_directory))
    camera = cv2.VideoCapture(int(source) if source.isdigit() else source)
    if not camera.isOpened():
        sys.exit(f"Cannot open the camera or video {source}.")
    camera.set(cv2.CAP_PROP_BUFFERSIZE, 1)  # Drops stale frames if the model is slower than the camera.
    while (frame := camera.read()[1]) is not None:
        result = follower.search(cv2.cvtColor(frame, cv2.COLOR_BGR2RGB))
        print(result.matches[0] if result.matches else "no match", flush=True)


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    main(*sys.argv[1:])
