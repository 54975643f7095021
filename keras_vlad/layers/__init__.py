"""Pooling, resizing and whitening layers. They work in any Keras model, on any backend."""

from keras_vlad.layers.global_pooling import GeM, MaxPool, MeanPool
from keras_vlad.layers.netvlad import GhostVLAD, NetVLAD
from keras_vlad.layers.resize import Resize
from keras_vlad.layers.salad import SALAD
from keras_vlad.layers.vlad import VLAD
from keras_vlad.layers.whitening import Whitening

__all__ = ["SALAD", "VLAD", "GeM", "GhostVLAD", "MaxPool", "MeanPool", "NetVLAD", "Resize", "Whitening"]
