import pytest

from keras_vlad.faces import Detector


@pytest.fixture(scope="session")
def yunet_path(real_data):
    return real_data / "models/face_detection_yunet_2023mar.onnx"


@pytest.fixture(scope="session")
def detector(yunet_path):
    return Detector(yunet_path)


@pytest.fixture(scope="session")
def portraits(real_data):
    """The paths of four uncropped images per person."""
    return [sorted(person.iterdir()) for person in sorted((real_data / "faces/val_uncropped").iterdir())]
