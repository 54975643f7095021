"""Classic VLAD, bag of words and Fisher vectors: estimators over local features, and models over images."""

from keras_vlad.classic.bag_of_words import BagOfWords
from keras_vlad.classic.features import FEATURES
from keras_vlad.classic.fisher import FisherVector
from keras_vlad.classic.image_model import ImageModel, build, load
from keras_vlad.classic.vlad import VLAD
from keras_vlad.specs.classic_presets import PRESETS

__all__ = ["FEATURES", "PRESETS", "VLAD", "BagOfWords", "FisherVector", "ImageModel", "build", "load"]
