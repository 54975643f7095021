"""The networks behind zoo models: a backbone, a pooling head and a projection. No training code."""

from keras_vlad.models.keras_compat import allow_dotted_names
from keras_vlad.models.network import PoolingNetwork
from keras_vlad.models.place_network import PlaceNetwork
from keras_vlad.models.set_network import SetNetwork

__all__ = ["PlaceNetwork", "PoolingNetwork", "SetNetwork", "allow_dotted_names"]
