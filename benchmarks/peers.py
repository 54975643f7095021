"""Runners for the PyTorch baselines: eager, compiled, and exported to onnxruntime and OpenVINO.

Each export has a static input shape. For a list of images, each core runs its own inference stream.
"""

import copy
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import torch
from onnxruntime import quantization

from benchmarks.networks import PeerNetwork
from keras_vlad.media.batches import CPU_COUNT
from keras_vlad.runtime.openvino_model import get_openvino_core, has_bfloat16
from keras_vlad.runtime.probes import make_synthetic_images

Runner = Callable[[np.ndarray], np.ndarray]
"""Maps uint8 `(batch, height, width, 3)` images to descriptors, both in host memory."""


def create_torch_runners(
    preset: str, size: tuple[int, int], device: str = "cpu", *, compiled: bool = False
) -> dict[str, Runner]:
    """Returns a runner for each PyTorch configuration, keyed by `"PRECISION, RUNTIME"`."""
    torch.backends.cudnn.benchmark = True
    network = PeerNetwork(preset, size).to(device, memory_format=torch.channels_last)
    half_precision = "float16" if device == "cuda" else "bfloat16"
    half_network = copy.deepcopy(network)
    half_network.backbone_dtype = getattr(torch, half_precision)
    half_network.backbone.to(half_network.backbone_dtype)
    networks = {"float32, PyTorch": network, f"{half_precision}, PyTorch": half_network}
    if compiled:
        networks |= {
            name.replace("PyTorch", "torch.compile"): torch.compile(
                eager_network, dynamic=False, options={"freezing": True}
            )
            for name, eager_network in networks.items()
        }

    @torch.no_grad()
    def run_network(network: PeerNetwork, images: np.ndarray) -> np.ndarray:
        return network(torch.from_numpy(images).to(device)).cpu().numpy()

    return {name: partial(run_network, network) for name, network in networks.items()}


def create_exported_runners(
    preset: str, shape: tuple[int, int, int], directory: Path, *, stream_count: int = 1
) -> dict[str, Runner]:
    """Returns runners for PyTorch's ONNX export for `(batch, height, width)`, cached in `directory`."""
    float_path, dynamic_int8_path, static_int8_path = _export_network(preset, shape, directory)
    half_precision = "bf16" if has_bfloat16() else "f32"
    runners = {
        "float32, onnxruntime": _create_ort_runner(float_path, stream_count),
        "float32, OpenVINO": _create_openvino_runner(float_path, stream_count, "f32"),
        "int8, OpenVINO": _create_openvino_runner(static_int8_path, stream_count, half_precision),
    }
    if has_bfloat16():
        runners["bfloat16, OpenVINO"] = _create_openvino_runner(float_path, stream_count, "bf16")
    if "dinov2" in preset:  # Dynamic quantization targets matrix products, and slows convolutions down.
        runners["int8, quantize_dynamic"] = _create_ort_runner(dynamic_int8_path, stream_count)
    return runners


def _create_ort_runner(path: Path, stream_count: int) -> Runner:
    options = ort.SessionOptions()
    options.intra_op_num_threads = CPU_COUNT // stream_count
    options.log_severity_level = 4
    session = ort.InferenceSession(path, options)
    map_batches = ThreadPoolExecutor(stream_count).map if stream_count > 1 else map
    batch_size = session.get_inputs()[0].shape[0]

    def run_batches(images: np.ndarray) -> np.ndarray:
        feeds = [{"image": batch} for batch in np.split(images, len(images) // batch_size)]
        return np.concatenate([outputs[0] for outputs in map_batches(partial(session.run, None), feeds)])

    return run_batches


def _create_openvino_runner(path: Path, stream_count: int, precision: str) -> Runner:
    config = {"INFERENCE_PRECISION_HINT": precision, "NUM_STREAMS": str(stream_count)}
    model = get_openvino_core().compile_model(path, "CPU", config)
    if stream_count == 1:
        return lambda images: model(images)[0]
    from openvino import AsyncInferQueue

    queue = AsyncInferQueue(model, 2 * stream_count)
    queue.set_callback(lambda request, store_output: store_output(request.get_output_tensor().data.copy()))
    batch_size = model.input().shape[0]

    def run_batches(images: np.ndarray) -> np.ndarray:
        outputs: list = [None] * (len(images) // batch_size)
        for index, batch in enumerate(np.split(images, len(outputs))):
            queue.start_async([batch], partial(outputs.__setitem__, index))
        queue.wait_all()
        return np.concatenate(outputs)

    return run_batches


def _export_network(preset: str, shape: tuple[int, int, int], directory: Path) -> list[Path]:
    """Returns the float32 export, and copies with a dynamically and a statically quantized backbone."""
    stem = f"{preset}-{'x'.join(map(str, shape))}"
    paths = [directory / f"{stem}-{variant}.onnx" for variant in ("plain", "dynamic", "static")]
    float_path, dynamic_int8_path, static_int8_path = paths
    if static_int8_path.exists():
        return paths
    directory.mkdir(parents=True, exist_ok=True)
    images = make_synthetic_images(*shape)
    with warnings.catch_warnings(action="ignore"):
        network, sample = PeerNetwork(preset, shape[1:]), torch.from_numpy(images)
        torch.onnx.export(network, sample, float_path, input_names=["image"], opset_version=20, dynamo=False)
    backbone_nodes = [
        node.name for node in onnx.load(float_path).graph.node if node.name.startswith("/backbone")
    ]
    options = {"nodes_to_quantize": backbone_nodes, "op_types_to_quantize": None, "per_channel": True}
    if "dinov2" in preset:
        options["op_types_to_quantize"] = ["MatMul"]
        quantization.quantize_dynamic(float_path, dynamic_int8_path, **options)
    quantization.quantize_static(
        float_path,
        static_int8_path,
        _CalibrationReader(images),
        activation_type=quantization.QuantType.QUInt8,
        extra_options={"MatMulConstBOnly": True, "OpTypesToExcludeOutputQuantization": ["MatMul"]},
        **options,
    )
    return paths


class _CalibrationReader(quantization.CalibrationDataReader):
    def __init__(self, images: np.ndarray) -> None:
        self._batches = iter([{"image": images}])

    def get_next(self) -> dict | None:
        return next(self._batches, None)
