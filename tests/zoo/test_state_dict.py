"""Reading state dicts: supported formats, invalid files, and no code execution."""

import sys

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from keras_vlad.core.errors import InputError
from keras_vlad.zoo.state_dict import StateDict

STATE = {"encoder.module.0.weight": torch.arange(6.0).reshape(2, 3)}
WRITERS = {
    "zip.pth": torch.save,
    "legacy.pth.tar": lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
    "model.safetensors": safetensors.torch.save_file,
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_tensors_are_float32_without_multi_gpu_prefix(name, dtype, tmp_path):
    WRITERS[name]({key: value.to(dtype) for key, value in STATE.items()}, tmp_path / name)
    tensor = StateDict(tmp_path / name).get_tensor("encoder.0.weight")
    np.testing.assert_array_equal(tensor, np.arange(6, dtype="float32").reshape(2, 3), strict=True)


def test_training_checkpoint_written_with_numpy_1(tmp_path):
    path = tmp_path / "checkpoint.pth.tar"
    WRITERS["legacy.pth.tar"]({"state_dict": STATE, "recalls": {1: np.float64(0.8)}}, path)
    assert b"numpy._core" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"numpy._core", b"numpy.core"))
    assert "encoder.0.weight" in StateDict(path)


def test_legacy_file_with_views_and_optimizer_state_needs_no_torch(tmp_path, monkeypatch):
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 2), torch.nn.BatchNorm2d(4))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.rand(2, 3, 4, 4)).sum().backward()
    optimizer.step()
    base = torch.arange(24.0).reshape(4, 6)
    state = model.state_dict()
    state |= {"transposed": base.T, "slice": base[1:, ::2], "parameter": model[0].bias, "empty": base[:0]}
    checkpoint = {"state_dict": state, "optimizer": optimizer.state_dict(), "recalls": np.ones(3)}
    WRITERS["legacy.pth.tar"](checkpoint, tmp_path / "checkpoint.pth")
    expected = {name: tensor.detach().float().numpy() for name, tensor in state.items()}
    monkeypatch.setitem(sys.modules, "torch", None)
    state_dict = StateDict(tmp_path / "checkpoint.pth")
    for name, values in expected.items():
        np.testing.assert_array_equal(state_dict.get_tensor(name), values, strict=True)


@pytest.mark.parametrize("shape", [(2, 30), (20, 3)])
def test_legacy_tensor_outside_its_storage_is_rejected(tmp_path, shape):
    class OversizedTensor:
        def __reduce__(self):
            rebuild, (storage, offset, _, *rest) = torch.zeros(2, 3).__reduce_ex__(2)
            return rebuild, (storage, offset, shape, *rest)

    WRITERS["legacy.pth.tar"]({"weight": OversizedTensor()}, tmp_path / "model.pth")
    with pytest.raises(InputError, match="not a PyTorch file"):
        StateDict(tmp_path / "model.pth")


@pytest.mark.parametrize("name", ["zip.pth", "legacy.pth.tar"])
def test_pickled_code_is_not_executed(name, tmp_path):
    class FileCreator:
        def __reduce__(self):
            return open, (str(tmp_path / "created"), "w")

    WRITERS[name]({"state_dict": STATE, "extra": FileCreator()}, tmp_path / name)
    with pytest.raises(InputError, match="could run code"):
        StateDict(tmp_path / name)
    assert not (tmp_path / "created").exists()


@given(name=st.sampled_from(list(WRITERS)), fraction=st.floats(0, 0.99))
def test_truncated_file_is_rejected(tmp_path_factory, name, fraction):
    path = tmp_path_factory.mktemp("truncated") / name
    WRITERS[name](STATE, path)
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(InputError, match="truncated"):
        StateDict(path)


def test_invalid_path_content_or_missing_torch_raises(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="No such file"):
        StateDict(tmp_path / "absent.pth")
    with pytest.raises(InputError, match="Is a directory"):
        StateDict(tmp_path)
    torch.save([1, 2], tmp_path / "list.pth")
    with pytest.raises(InputError, match="no named tensors"):
        StateDict(tmp_path / "list.pth")
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(InputError, match="pip install torch"):
        StateDict(tmp_path / "list.pth")
