"""Synthetic faces, and tiny ONNX models that detect and embed them.

A face is a square of 4x4 saturated color blocks that encode the identity, on a grayscale background.
"""

import numpy as np
import onnx
from onnx import helper, numpy_helper, parser
from PIL import Image

from keras_vlad.media.crops import FACE_LANDMARKS, FACE_SIZE
from tests.embedders import write_embedder

# The seeds give pairwise cosine similarities far below the default threshold under `write_face_embedder`.
IDENTITY_SEEDS = {"Ada": 0, "Bob": 1, "Cyd": 5, "Dee": 7}

_COLORS = 255 * np.uint8([[1, 0, 0], [0, 1, 0], [0, 0, 1], [0, 1, 1], [1, 0, 1], [1, 1, 0]])

# Each stride-8 cell predicts the bounding box of the saturated pixels in the 136-pixel window around it.
# It scores 1 if that box is centered on the cell, is 12-120 pixels wide and high, and is mostly saturated.
# Strides 16 and 32 score 0. The input size is fixed, as in OpenCV's file.
_DETECTOR_GRAPH = """
<ir_version: 8, opset_import: ["" : 17]>
detector (float[1, 3, 640, 640] input) => ({outputs})
<float min_saturation = {{128}}, float offset = {{10000}}, float max_center_distance = {{1}},
 float min_size = {{1.5}}, float max_size = {{15}}, float one = {{1}}, float stride = {{8}},
 int64 x_axis = {{3}}, int64 y_axis = {{2}}, int64[3] flat_shape = {{1, 0, -1}},
 float[2] cell_center = {{0.5, 0.5}}, float half = {{0.5}}, float min_fill = {{0.7}}> {{
    brightest = ReduceMax <axes = [1]> (input)
    darkest = ReduceMin <axes = [1]> (input)
    saturation = Sub (brightest, darkest)
    is_saturated = Greater (saturation, min_saturation)
    mask = Cast <to = 1> (is_saturated)

    zeros = Sub (mask, mask)
    ones = Add (zeros, one)
    x = CumSum (ones, x_axis)
    y = CumSum (ones, y_axis)
    xy = Concat <axis = 1> (x, y)
    flipped_xy = Sub (offset, xy)
    coordinates = Concat <axis = 1> (xy, flipped_xy)
    masked = Mul (coordinates, mask)
    cell_maxima = MaxPool <kernel_shape = [8, 8], strides = [8, 8]> (masked)
    window_maxima = MaxPool <kernel_shape = [17, 17], pads = [8, 8, 8, 8]> (cell_maxima)
    cell_ends = MaxPool <kernel_shape = [8, 8], strides = [8, 8]> (xy)
    maps = Concat <axis = 1> (window_maxima, cell_ends)
    flat_maps = Reshape (maps, flat_shape)
    cells = Transpose <perm = [0, 2, 1]> (flat_maps)
    box_end, flipped_first, cell_end = Split <axis = 2> (cells)

    first = Sub (offset, flipped_first)
    box_start = Sub (first, one)
    cell_start = Sub (cell_end, stride)
    start_pixels = Sub (box_start, cell_start)
    start = Div (start_pixels, stride)
    signed_size = Sub (box_end, box_start)
    size_pixels = Max (signed_size, one)
    size = Div (size_pixels, stride)
    half_size = Mul (size, half)
    center = Add (start, half_size)
    log_size = Log (size)
    bbox_8 = Concat <axis = 2> (center, log_size)
    box = Concat <axis = 2> (start, size)
    landmarks = MatMul (box, landmark_matrix)
    kps_8 = Add (landmarks, landmark_bias)

    center_offset = Sub (center, cell_center)
    center_distance = Abs (center_offset)
    is_centered = Less (center_distance, max_center_distance)
    is_large_enough = GreaterOrEqual (size, min_size)
    is_small_enough = LessOrEqual (size, max_size)
    is_in_range = And (is_large_enough, is_small_enough)
    is_face = And (is_centered, is_in_range)
    axis_scores = Cast <to = 1> (is_face)
    cls_8 = ReduceMin <axes = [2]> (axis_scores)

    cell_areas = AveragePool <kernel_shape = [8, 8], strides = [8, 8]> (mask)
    window_areas = Conv <pads = [8, 8, 8, 8]> (cell_areas, window_kernel)
    flat_areas = Reshape (window_areas, flat_shape)
    mask_area = Transpose <perm = [0, 2, 1]> (flat_areas)
    box_area = ReduceProd <axes = [2]> (size)
    fill = Div (mask_area, box_area)
    is_filled = Greater (fill, min_fill)
    obj_8 = Cast <to = 1> (is_filled)
    {empty_strides}
}}"""

_EMPTY_STRIDE = """
    zero_map_{0} = MaxPool <kernel_shape = [1, 1], strides = [{0}, {0}]> (zeros)
    flat_zeros_{0} = Reshape (zero_map_{0}, flat_shape)
    cls_{0} = Transpose <perm = [0, 2, 1]> (flat_zeros_{0})
    obj_{0} = Identity (cls_{0})
    bbox_{0} = Concat <axis = 2> (cls_{0}, cls_{0}, cls_{0}, cls_{0})
    kps_{0} = Concat <axis = 2> (bbox_{0}, bbox_{0}, cls_{0}, cls_{0})
"""


def write_face_detector(path):
    """Writes a detector with YuNet's inputs and outputs, and returns `path`.

    Its landmarks are the alignment template scaled to the box, so an aligned face is the drawn square.
    A face must be at least 80 pixels from the center of any other.
    """
    outputs = ", ".join(
        f"float[1, {(640 // stride) ** 2}, {width}] {name}_{stride}"
        for name, width in {"cls": 1, "obj": 1, "bbox": 4, "kps": 10}.items()
        for stride in (8, 16, 32)
    )
    empty_strides = _EMPTY_STRIDE.format(16) + _EMPTY_STRIDE.format(32)
    model = parser.parse_model(_DETECTOR_GRAPH.format(outputs=outputs, empty_strides=empty_strides))
    xy_selector = np.tile(np.eye(2), 5)
    template = (np.ravel(FACE_LANDMARKS) + 0.5) / FACE_SIZE
    constants = {
        "window_kernel": np.ones((1, 1, 17, 17)),
        "landmark_matrix": np.vstack([xy_selector, xy_selector * template]),
        "landmark_bias": np.full(10, -0.5 / 8),  # Landmarks are pixel centers, in units of the stride.
    }
    for name, values in constants.items():
        model.graph.initializer.append(numpy_helper.from_array(np.float32(values), name))
    onnx.save(model, path)
    return path


def write_face_embedder(path):
    """Writes an embedder that centers its own 0-255 input, as SFace does, and returns `path`."""
    write_embedder(path)
    model = onnx.load(path)
    model.graph.node[0].input[0] = "centered"
    model.graph.node.insert(0, helper.make_node("Sub", ["data", "mid_gray"], ["centered"]))
    model.graph.initializer.append(numpy_helper.from_array(np.array(127.5, np.float32), "mid_gray"))
    onnx.save(model, path)
    return path


def draw_face(name, size=FACE_SIZE):
    """Returns the aligned face of `name`, a key of `IDENTITY_SEEDS`, as a Pillow image."""
    blocks = _COLORS[np.random.default_rng(IDENTITY_SEEDS[name]).integers(len(_COLORS), size=(4, 4))]
    return Image.fromarray(blocks).resize((size, size), Image.Resampling.NEAREST)


def draw_scene(*faces, size=(480, 240), background_seed=0):
    """Returns a Pillow image of `size` (width, height) with `faces`, each `(name, left, top, side)`."""
    background = np.random.default_rng(background_seed).integers(256, size=(6, 12), dtype=np.uint8)
    image = Image.fromarray(background).resize(size, Image.Resampling.BILINEAR).convert("RGB")
    for name, left, top, side in faces:
        image.paste(draw_face(name, side), (left, top))
    return image


def write_scene(path, *faces, **options):
    """Saves `draw_scene(*faces, **options)`, and returns `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draw_scene(*faces, **options).save(path)
    return path
