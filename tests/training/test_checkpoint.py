from dataclasses import replace

import numpy as np
import pytest

from keras_vlad.core.errors import InputError
from keras_vlad.training import checkpoint
from keras_vlad.training.checkpoint import TrainingCheckpoint


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_load_checks_size_before_parsing(tmp_path, monkeypatch, save):
    monkeypatch.setattr(checkpoint, "CHECKPOINT_BYTES", replace(checkpoint.CHECKPOINT_BYTES, maximum=1000))
    save(tmp_path / "run.npz", np.zeros(1000))
    with pytest.raises(InputError, match="too large"):
        TrainingCheckpoint.load(tmp_path / "run.npz")
