"""The zoo model for sets of face images or of precomputed vectors."""

from typing import Any

import keras

from keras_vlad.data import Identities
from keras_vlad.layers import Resize
from keras_vlad.media.resize import ResizeRule
from keras_vlad.models import SetNetwork
from keras_vlad.training import kmeans_init
from keras_vlad.training.sets import fit
from keras_vlad.zoo.model import ZooModel

FACE_DIM = 128


def build_face_embedder(backbone: keras.Model, rule: ResizeRule) -> keras.Model:
    """Returns a model that computes one L2-normalized vector per face from the features of `backbone`."""
    faces, initializer = keras.Input((None, None, 3)), keras.initializers.Orthogonal(seed=0)
    x = backbone(Resize(rule.height, rule.width)(faces))
    x = keras.layers.Dropout(0.4, seed=0)(keras.layers.Flatten()(x))
    x = keras.layers.Dense(FACE_DIM, use_bias=False, kernel_initializer=initializer)(x)
    x = keras.layers.BatchNormalization(momentum=0.9, dtype="float32")(x)
    return keras.Model(faces, keras.layers.UnitNormalization(dtype="float32")(x), name="faces")


@keras.saving.register_keras_serializable("keras_vlad")
class SetModel(ZooModel, SetNetwork):
    """Computes one L2-normalized descriptor per set, with shape `(sets, dim)`.

    The input is `{"images": (sets, members, height, width, 3), "weights": (sets, members)}`: RGB in [0, 255]
    and optional weights, 0 for padding. Without a backbone, `"vectors"` replaces `"images"`.
    """

    dataset_class = Identities

    def adapt(self, data: Identities, *, seed: int = 0) -> None:
        """Initializes the head as a weighted mean, with ghost clusters on the uninformative members."""
        fit.adapt_set_model(self, data, seed=seed)

    def _fit_recipe(self, dataset: Identities, **kwargs: Any) -> keras.callbacks.History:
        return fit.fit_set_model(self, dataset, **kwargs)

    def _prepare_for_arrays(self, x: Any) -> None:
        if self.needs_adaptation:
            kmeans_init.adapt_layers(self, x, 0)
            self.vocabulary = "fitted"
