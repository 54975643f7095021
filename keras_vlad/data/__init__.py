"""Dataset loaders for places, faces and public benchmarks."""

from typing import TYPE_CHECKING

from keras_vlad.core.lazy_import import create_lazy_getattr

if TYPE_CHECKING:
    from keras_vlad.data.benchmarks.faces import Templates, templates
    from keras_vlad.data.benchmarks.objects import Objects, objects
    from keras_vlad.data.identity_dataset import Identities, identities
    from keras_vlad.data.place_dataset import Places
    from keras_vlad.data.place_loader import places

__all__ = ["Identities", "Objects", "Places", "Templates", "identities", "objects", "places", "templates"]

_MODULE_BY_NAME = {
    "Identities": "data.identity_dataset",
    "Objects": "data.benchmarks.objects",
    "Places": "data.place_dataset",
    "Templates": "data.benchmarks.faces",
    "identities": "data.identity_dataset",
    "objects": "data.benchmarks.objects",
    "places": "data.place_loader",
    "templates": "data.benchmarks.faces",
}
__getattr__ = create_lazy_getattr(_MODULE_BY_NAME)
