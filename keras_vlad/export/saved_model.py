"""Export to a TensorFlow SavedModel that loads without this package."""

from typing import Any

import keras
import tensorflow as tf

from keras_vlad.core.atomic_write import StrPath
from keras_vlad.core.errors import ExportError
from keras_vlad.core.output_guard import SAVED_MODEL, write_output
from keras_vlad.export.samples import PARITY_SAMPLES, load_samples, make_probes
from keras_vlad.export.signature import Signature, disable_mixed_precision, infer_signature
from keras_vlad.models.onnx_faces import OnnxFaceNetwork
from keras_vlad.runtime.parity import ParityReport, compare_outputs
from keras_vlad.runtime.probes import make_inputs


def to_saved_model(model: keras.Model, path: StrPath, *, photos: Any = None) -> ParityReport:
    """Exports `model` as a SavedModel, which is kept only if it matches Keras after reloading.

    Its `serve` function and its `serving_default` signature have the inputs and outputs of `to_onnx`, except
    for the local features, which TensorFlow Serving would send with every response.

    Args:
        model: A zoo model, or any Keras model.
        path: A new or empty directory, or an existing SavedModel, which is replaced.
        photos: Additional inputs for the parity check, as in `to_onnx`.
    """
    if isinstance(model, OnnxFaceNetwork):
        raise ExportError(f"{model.name} has an ONNX backbone, so it can be exported to ONNX only.")
    signature, info = infer_signature(model, photos, local_features=False)
    with write_output(path, SAVED_MODEL) as temporary_path, disable_mixed_precision(model):
        samples = load_samples(photos, signature, info)
        probes = make_probes(signature, info, samples)
        cases = [(make_inputs(probe.input_specs), probe.expected) for probe in probes]
        cases += [(inputs, signature.run(inputs)) for inputs in samples[:PARITY_SAMPLES]]
        archive = keras.export.ExportArchive()
        archive.track(model)
        archive.add_endpoint("serve", signature.call, [tensor.spec for tensor in signature.inputs])
        try:
            archive.write_out(str(temporary_path), verbose=False)
        except tf.errors.OpError as error:
            raise ExportError(f"Cannot write {path}: {error.message}") from error
        (temporary_path / "assets.extra").mkdir()
        (temporary_path / "assets.extra" / "keras_vlad.json").write_text(info.to_json())

        loaded = tf.saved_model.load(str(temporary_path))
        run = Signature(signature.inputs, loaded.serve).run
        row = compare_outputs(run, cases, provider="TensorFlow", arithmetic="float32")
        report = ParityReport(info, (row,))
        if not row.passed:
            raise ExportError(f"{path} was not written: the SavedModel differs from Keras.\n{report}")
    return report
