"""Optimization passes for ONNX graphs. None of them imports TensorFlow."""
