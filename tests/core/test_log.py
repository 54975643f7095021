import subprocess
import sys

import pytest

from keras_vlad.core.log import log_warning


@pytest.mark.parametrize("imports_first", [False, True])
@pytest.mark.parametrize(
    ("setup", "expected_stdout", "expected_stderr"),
    [
        ("pass", "", "info\nwarning\n"),
        ("logger.setLevel('WARNING')", "", "warning\n"),
        ("logger.setLevel('ERROR')", "", ""),
        ("logging.disable()", "", ""),
        ("logger.addFilter(lambda record: record.msg == 'info')", "", "info\n"),
        ("logging.basicConfig(stream=sys.stdout)", "INFO:keras_vlad:info\nWARNING:keras_vlad:warning\n", ""),
        ("logger.addHandler(logging.StreamHandler(sys.stdout))", "info\nwarning\n", ""),
    ],
)
def test_logging_configuration_is_respected(setup, expected_stdout, expected_stderr, imports_first):
    steps = [setup, "from keras_vlad.core.log import log_info, log_warning"]
    program = [
        "import logging, sys; logger = logging.getLogger('keras_vlad')",
        *(reversed(steps) if imports_first else steps),
        "log_info('info'); log_warning('warning')",
    ]
    result = subprocess.run(
        [sys.executable, "-c", "\n".join(program)], capture_output=True, text=True, check=True
    )
    assert (result.stdout, result.stderr) == (expected_stdout, expected_stderr)


def test_record_names_the_caller_and_keeps_percent_signs(caplog):
    log_warning("50%s")
    (record,) = caplog.records
    assert (record.pathname, record.getMessage()) == (__file__, "50%s")
