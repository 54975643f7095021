"""Model zoo for place and face recognition."""

from keras_vlad.specs.presets import PRESETS
from keras_vlad.zoo.factory import build
from keras_vlad.zoo.loading import load
from keras_vlad.zoo.model import ZooModel
from keras_vlad.zoo.onnx_faces import OnnxFaceModel
from keras_vlad.zoo.place_model import PlaceModel
from keras_vlad.zoo.set_model import SetModel

__all__ = ["PRESETS", "OnnxFaceModel", "PlaceModel", "SetModel", "ZooModel", "build", "load"]
