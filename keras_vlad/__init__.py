"""Place and face recognition with NetVLAD, GhostVLAD and classic VLAD.

Public names are imported lazily, so a program that only runs an `.onnx` file never imports Keras.
"""

import os
import sys
from importlib import import_module
from typing import TYPE_CHECKING

from keras_vlad.core.lazy_import import create_lazy_getattr

if TYPE_CHECKING:
    from keras_vlad import classic, data, export, layers, losses, zoo
    from keras_vlad.core.errors import KerasVladError
    from keras_vlad.data.item import Item
    from keras_vlad.faces import Detector, find_faces, pool_faces
    from keras_vlad.index.index import Index
    from keras_vlad.index.temporal.localizer import Follower
    from keras_vlad.index.temporal.loop_closure import find_loops
    from keras_vlad.media.video import Frame, frames_of
    from keras_vlad.runtime.encoder import Encoder
    from keras_vlad.training.kmeans_init import adapt
    from keras_vlad.workflows.compare import compare
    from keras_vlad.workflows.hub import save_for_hub

# onnxruntime reads this at import, and sends usage data unless it is set.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
if "HF_HUB_DISABLE_TELEMETRY" not in os.environ:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    if "huggingface_hub.constants" in sys.modules:  # It has already read the environment.
        vars(sys.modules["huggingface_hub.constants"])["HF_HUB_DISABLE_TELEMETRY"] = True

__all__ = [
    "Detector",
    "Encoder",
    "Follower",
    "Frame",
    "Index",
    "Item",
    "KerasVladError",
    "adapt",
    "classic",
    "compare",
    "data",
    "export",
    "find_faces",
    "find_loops",
    "frames_of",
    "layers",
    "losses",
    "pool_faces",
    "save_for_hub",
    "zoo",
]

_MODULE_BY_NAME = {
    "compare": "workflows.compare",
    "save_for_hub": "workflows.hub",
    "Detector": "faces",
    "find_faces": "faces",
    "pool_faces": "faces",
    "Encoder": "runtime.encoder",
    "find_loops": "index.temporal.loop_closure",
    "Follower": "index.temporal.localizer",
    "Frame": "media.video",
    "frames_of": "media.video",
    "Index": "index.index",
    "Item": "data.item",
    "KerasVladError": "core.errors",
    "adapt": "training.kmeans_init",
}
__getattr__ = create_lazy_getattr({name: name for name in __all__} | _MODULE_BY_NAME)


def __dir__() -> list[str]:
    return __all__


if "keras" in sys.modules:  # Registers the Keras classes, so that `load_model` finds them.
    import_module(f"{__name__}.zoo")
    import_module(f"{__name__}.losses")
