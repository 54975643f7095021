import logging

import pytest
from tqdm import tqdm

from keras_vlad.core.progress import create_progress_bar


@pytest.mark.parametrize(("level", "is_visible"), [(logging.NOTSET, True), (logging.WARNING, False)])
def test_log_level_controls_progress_bars(level, is_visible, caplog):
    caplog.set_level(level, "keras_vlad")
    with create_progress_bar("Embedding", 10) as progress:
        assert isinstance(progress, tqdm) == is_visible
