"""Inference with exported files, without Keras or TensorFlow."""

from typing import Literal

Target = Literal["portable", "cpu", "cuda"]
Precision = Literal["float32", "float16", "int8"]
BackendName = Literal["auto", "onnxruntime", "openvino"]
