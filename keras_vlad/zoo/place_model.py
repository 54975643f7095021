"""The zoo model for place recognition."""

from typing import Any

import keras

from keras_vlad.data import Places
from keras_vlad.models import PlaceNetwork
from keras_vlad.training.places import dim_reduction, fit
from keras_vlad.zoo.model import ZooModel


@keras.saving.register_keras_serializable("keras_vlad")
class PlaceModel(ZooModel, PlaceNetwork):
    """Maps `(batch, height, width, 3)` RGB in [0, 255] to `(batch, dim)` L2-normalized descriptors."""

    dataset_class = Places

    def adapt(self, data: Any, *, seed: int = 0) -> None:
        """Fits the cluster centers by k-means on a sample of images. Skips an already trained head.

        Args:
            data: A `Places` dataset, an image directory, a list of images, or batches of images.
            seed: Seed for sampling and k-means.
        """
        fit.adapt_place_model(self, data, seed=seed)

    def whiten(self, data: Any, dim: int = 1024, *, seed: int = 0) -> None:
        """Fits a dimension-reducing whitening on at most 10,000 images, and appends it to the model.

        Args:
            data: A `Places` dataset, an image directory, or a list or array of images. Camera positions
                provide positive pairs, which improve the whitening.
            dim: The new descriptor dimension.
            seed: Seed for sampling.
        """
        fit.whiten_place_model(self, data, dim, seed=seed)

    def evaluate(self, x: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Returns a dict of `recall_at_{1,5,10}` if `x` is a `Places` dataset. Otherwise as in Keras."""
        if not isinstance(x, Places):
            return super().evaluate(x, *args, **kwargs)
        return fit.evaluate_place_model(self, x)

    def _fit_recipe(self, dataset: Places, **kwargs: Any) -> keras.callbacks.History:
        return fit.fit_place_model(self, dataset, **kwargs)

    def _prepare_for_arrays(self, x: Any) -> None:
        if self.needs_adaptation:
            self.adapt(x)
        dim_reduction.drop_whitening(self)
