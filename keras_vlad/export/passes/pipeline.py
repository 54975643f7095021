"""The sequence of passes for each target and precision."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import onnx
import onnx_ir as ir
import onnxruntime as ort

from keras_vlad.export.passes import graphs, rewrites
from keras_vlad.export.passes.float16 import convert_to_float16
from keras_vlad.export.passes.quantization import quantize_to_int8
from keras_vlad.export.passes.winograd import apply_winograd
from keras_vlad.runtime import Precision, Target
from keras_vlad.runtime.ort_session import CPU
from keras_vlad.runtime.probes import Arrays


def optimize_model(
    model: ir.Model, target: Target, precision: Precision = "float32", samples: Sequence[Arrays] = ()
) -> ir.Model:
    """Returns the optimized form of a converted float32 `model`, which must not be used afterwards.

    `samples` calibrate int8, or test float16 for overflow.
    """
    if (target, precision) != ("portable", "float32"):
        model = _run_onnxruntime_optimizer(model)
        rewrites.apply_common_rewrites(model)
    rewrites.apply_target_rewrites(model, target)
    if precision == "int8":
        quantize_to_int8(model, samples)
    elif precision == "float16":
        convert_to_float16(model, samples)
    elif target == "cpu":
        apply_winograd(model)
    if precision != "float32":
        rewrites.store_head_in_float16(model)
    return model


def _run_onnxruntime_optimizer(model: ir.Model) -> ir.Model:
    """Folds batch norms and pads into convolutions, and fuses layer norms, for any execution provider."""
    output_count, matrices = len(model.graph.outputs), graphs.detach_matrices(model)
    # A set model is split at "vectors" when it is loaded. As a graph output, that value keeps its name.
    model.graph.outputs.extend(x for node in model.graph for x in node.outputs if x.name == "vectors")
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.add_session_config_entry("session.disable_prepacking", "1")
    with tempfile.TemporaryDirectory() as directory:
        options.optimized_model_filepath = str(Path(directory, "model.onnx"))
        ort.InferenceSession(
            ir.to_proto(model).SerializeToString(),
            options,
            [CPU],
            disabled_optimizers=["MatMulAddFusion"],
            enable_fallback=False,
        )
        optimized = ir.from_proto(onnx.load(options.optimized_model_filepath))
    while len(optimized.graph.outputs) > output_count:
        optimized.graph.outputs.pop()
    graphs.attach_matrices(optimized, matrices)
    optimized.opset_imports.clear()
    optimized.opset_imports.update(model.opset_imports)
    return optimized
