import pytest

from keras_vlad.core.errors import InputError
from keras_vlad.model_loader import open_model


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("vlad_sif", {}, "Did you mean 'vlad_sift'"),
        ("missing.onnx", {}, "no model file"),
        ("weights.pth", {}, "goes to --weights"),
        ("vlad_sift", {"weights": "pitts30k"}, "Leave out --weights"),
        ("vlad_sift", {"device": "gpu"}, "cpu, cuda"),
    ],
)
def test_invalid_model_errors(name, options, message):
    with pytest.raises(InputError, match=message):
        open_model(name, **options)
