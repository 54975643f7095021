"""SavedModel and ONNX export of any Keras model, validated against Keras.

Attributes are imported lazily: importing this package imports neither TensorFlow nor onnx.
"""

from typing import TYPE_CHECKING

from keras_vlad.core.lazy_import import create_lazy_getattr

if TYPE_CHECKING:
    from keras_vlad.export.onnx_file import ExportReport, to_onnx
    from keras_vlad.export.saved_model import to_saved_model
    from keras_vlad.runtime.parity import check

__all__ = ["ExportReport", "check", "to_onnx", "to_saved_model"]

_MODULE_BY_NAME = {
    "ExportReport": "export.onnx_file",
    "check": "runtime.parity",
    "to_onnx": "export.onnx_file",
    "to_saved_model": "export.saved_model",
}
__getattr__ = create_lazy_getattr(_MODULE_BY_NAME)
