"""Prints an image's descriptor, using only onnxruntime, NumPy and Pillow.

python example.py model.onnx image.jpg
"""

import json
import math
import sys

import numpy as np
import onnxruntime
from PIL import Image, ImageOps


def size_for(rule, height, width):
    """Returns the (height, width) to which the resize `rule` scales an image."""
    if rule is None or rule["mode"] == "fixed":  # With a fixed size, the graph does the resizing.
        return height, width
    if rule["mode"] == "limit":
        scale, multiple = min(1, max(rule["height"], rule["width"]) / max(height, width)), 1
    else:
        scale, multiple = math.sqrt(rule["height"] * rule["width"] / (height * width)), rule["multiple"]
    return tuple(max(1, round(side * scale / multiple)) * multiple for side in (height, width))


if __name__ == "__main__":
    session = onnxruntime.InferenceSession(sys.argv[1])
    info = json.loads(session.get_modelmeta().custom_metadata_map["keras_vlad.info"])

    image = ImageOps.exif_transpose(Image.open(sys.argv[2])).convert("RGB")
    height, width = size_for(info["resize"], image.height, image.width)
    pixels = np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))

    (descriptors,) = session.run(["descriptor"], {"image": pixels[None]})
    print(*descriptors[0], sep="\n")
