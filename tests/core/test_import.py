"""Side effects of importing the package, each checked in a new process."""

import os
import re
import subprocess
import sys

import pytest

STATE_COMPARISON = """
import gc, logging, os, sys
import av, cv2, keras, matplotlib, numpy, onnxruntime, PIL.Image, PIL.ImageFile, sklearn, threadpoolctl

def get_state():
    loggers = logging.getLogger(), logging.getLogger("keras_vlad")
    return {
        "environment": {name: value for name, value in os.environ.items() if "TELEMETRY" not in name},
        "logging": [(logger.level, logger.handlers[:], logger.propagate) for logger in loggers],
        "interpreter": (gc.isenabled(), sys.excepthook, sys.stdout, sys.stderr),
        "numpy": (numpy.geterr(), numpy.get_printoptions()),
        "threads": (cv2.getNumThreads(), [pool["num_threads"] for pool in controller.info()]),
        "pillow": (PIL.Image.MAX_IMAGE_PIXELS, PIL.ImageFile.LOAD_TRUNCATED_IMAGES),
        "av": av.logging.get_level(),
        "matplotlib": matplotlib.get_backend(auto_select=False),
        "keras": [dict(vars(cls)) for cls in (keras.Model, keras.layers.Layer, keras.Variable)],
    }

controller = threadpoolctl.ThreadpoolController()
before = get_state()
import keras_vlad
for name in keras_vlad.__all__:
    getattr(keras_vlad, name)
import keras_vlad.cli
after = get_state()
print([key for key in before if before[key] != after[key]])
"""


def run_python(program, **variables):
    environment = {
        name: value for name, value in os.environ.items() if not re.search("TELEMETRY|TRACK|OPENBLAS", name)
    }
    return subprocess.check_output(
        [sys.executable, "-c", program], env=environment | variables, text=True
    ).strip()


def test_import_sets_only_telemetry_variables():
    program = (
        "import os; before = dict(os.environ); import keras_vlad; print(*sorted(os.environ.keys() - before))"
    )
    assert run_python(program) == "HF_HUB_DISABLE_TELEMETRY ORT_DISABLE_TELEMETRY"


def test_public_names_leave_process_state_unchanged():
    assert run_python(STATE_COMPARISON) == "[]"


@pytest.mark.parametrize(("variables", "expected"), [({}, "1"), ({"ORT_DISABLE_TELEMETRY": "0"}, "0")])
def test_onnxruntime_telemetry_is_off_by_default(variables, expected):
    program = (
        "import os, sys, keras_vlad; print(os.environ['ORT_DISABLE_TELEMETRY'], 'onnxruntime' in sys.modules)"
    )
    assert run_python(program, **variables) == f"{expected} False"


def test_cli_sets_the_blas_timeout_before_numpy_is_imported():
    program = (
        "import os, sys; from keras_vlad.cli import main\n"
        "def report(event, arguments):\n"
        "    if event == 'import' and arguments[0] == 'numpy':\n"
        "        print(os.environ.get('OPENBLAS_THREAD_TIMEOUT'), flush=True); os._exit(0)\n"
        "assert 'numpy' not in sys.modules\n"
        "sys.addaudithook(report); sys.argv[1:] = ['search', 'index', 'query.jpg']; main()"
    )
    assert run_python(program) == "16"
