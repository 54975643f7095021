"""The stand-alone examples in `export/`."""

import os
import runpy
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from keras_vlad.media.resize import ResizeRule
from tests.runtime.stored import IMAGES, KERAS_OUTPUTS, PLACE_MODEL

EXAMPLES = Path(__file__).parents[2] / "export"


def assert_prints_the_descriptor(command, directory):
    Image.fromarray(IMAGES[0]).save(directory / "frame.ppm")
    printed = subprocess.check_output([*command, PLACE_MODEL, directory / "frame.ppm"], text=True)
    np.testing.assert_allclose(np.array(printed.split(), float), KERAS_OUTPUTS["places"][0], atol=1e-5)


def test_python_example_prints_descriptor(tmp_path):
    assert_prints_the_descriptor([sys.executable, EXAMPLES / "example.py"], tmp_path)


@given(st.sampled_from(["area", "limit"]), st.integers(1, 5000), st.integers(1, 5000))
def test_python_example_resizes_like_library(mode, height, width):
    rule, size_for = ResizeRule(mode, 224, 308, 14), runpy.run_path(EXAMPLES / "example.py")["size_for"]
    assert size_for(asdict(rule), height, width) == rule.compute_size(height, width)


@pytest.mark.skipif("ONNXRUNTIME" not in os.environ, reason="set ONNXRUNTIME as in export/README.md")
def test_cpp_example_prints_descriptor(tmp_path):
    root, program = Path(os.environ["ONNXRUNTIME"]), tmp_path / "example"
    headers = next(root.rglob("onnxruntime_cxx_api.h")).parent
    libraries = [f"-L{root}/lib", f"-Wl,-rpath,{root}/lib", "-lonnxruntime"]
    subprocess.run(
        ["c++", "-std=c++17", EXAMPLES / "example.cpp", f"-I{headers}", *libraries, "-o", program], check=True
    )
    assert_prints_the_descriptor([program], tmp_path)
