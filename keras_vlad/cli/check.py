"""The `keras-vlad check` command."""

import json
from typing import Annotated

from typer import Argument, Option

from keras_vlad.cli import options
from keras_vlad.core.errors import ExportError
from keras_vlad.core.log import log_info


def check(
    file: Annotated[str, Argument(help="An exported .onnx file, or hf://owner/name.")],
    device: Annotated[str | None, Option(help="cpu or cuda. Default: all installed providers.")] = None,
    as_json: options.AsJson = False,
) -> None:
    """Check that an exported model reproduces its Keras outputs on this machine."""
    from keras_vlad.core.downloads import resolve_local_path
    from keras_vlad.runtime import parity

    report = parity.check(resolve_local_path(file, "model.onnx"), device=device)
    log_info(f"Model: {report.info}")
    print(json.dumps(report.to_dict()) if as_json else report)
    if not report.passed:
        raise ExportError(f"{file} fails the parity check on this machine.")
