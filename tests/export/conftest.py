"""Small models and images, built once per session."""

import numpy as np
import pytest

from keras_vlad.runtime.probes import make_synthetic_images
from tests.export import models


@pytest.fixture(scope="session")
def images():
    return list(make_synthetic_images(12, 64, 80))


@pytest.fixture(scope="session")
def place_model(images):
    return models.build_place_model(np.array(images))


@pytest.fixture(scope="session")
def set_model():
    return models.build_set_model(models.build_backbone(64))
