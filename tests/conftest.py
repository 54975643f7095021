"""Fixtures that the whole suite shares."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def real_data():
    """The directory of public research data, which is not part of the project."""
    directory = Path(os.environ.get("KERAS_VLAD_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not directory.is_dir():
        pytest.skip("needs the research data: set KERAS_VLAD_DATA to its directory")
    return directory


@pytest.fixture
def captured_logs(caplog):
    """A function that returns the library's log messages since its previous call."""

    def read_logs():
        text = "".join(f"{record.getMessage()}\n" for record in caplog.records if record.name == "keras_vlad")
        caplog.clear()
        return text

    return read_logs


@pytest.fixture(scope="session")
def cli():
    """Runs `keras-vlad` in a new process, and checks the exit status and that no traceback shows."""

    def run(*arguments, fails=False, **options):
        command = [sys.executable, "-m", "keras_vlad", *map(str, arguments)]
        result = subprocess.run(command, capture_output=True, text=True, **options)
        assert "Traceback" not in result.stderr, result.stderr
        assert bool(result.returncode) == fails, result.stderr
        return result

    return run


@pytest.fixture(scope="session")
def streets(tmp_path_factory):
    """A directory with synthetic `train` and `val` streets."""
    from tests import tiny

    directory = tmp_path_factory.mktemp("streets")
    tiny.write_street(directory / "train", 24, seed=0)
    tiny.write_street(directory / "val", 16, seed=1)
    return directory
