"""The `keras-vlad` command, which parses arguments, calls the library and prints results."""

import gc
import io
import os
import sys
from importlib import import_module

from keras_vlad.core.errors import KerasVladError
from keras_vlad.core.log import ConsoleHandler, logger

COMMANDS = (
    "demo",
    "models",
    "train",
    "evaluate",
    "export",
    "check",
    "share",
    "embed",
    "index",
    "search",
    "remove",
    "compare",
    "loops",
    "pairs",
    "explain",
)


def main() -> None:
    """Runs the command in `sys.argv`. A user error prints one message and exits with status 1."""
    if sys.argv[1:2] == ["search"]:  # Startup is mostly imports, which create little garbage.
        gc.disable()
    # Idle OpenBLAS workers otherwise spin for 0.1 s and slow down inference. NumPy reads this at import.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")
    import typer

    logger.addHandler(ConsoleHandler())
    logger.propagate = False  # TensorFlow may give the root logger a handler, which would print twice.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    # A legacy code page cannot encode every name. Undecodable bytes in a name reach stdout unchanged.
    for stream, errors in (sys.stdout, sys.getfilesystemencodeerrors()), (sys.stderr, "backslashreplace"):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors=errors)
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

    @app.callback(help="Place and face recognition with VLAD.")
    def parse_global_options(
        version: bool = typer.Option(False, "--version", callback=_print_version, help="Print the version."),
    ) -> None: ...

    # A command is the function `NAME.NAME`. Only the invoked one is imported.
    for name in [name for name in COMMANDS if [name] == sys.argv[1:2]] or COMMANDS:
        app.command(name)(getattr(import_module(f"{__name__}.{name}"), name))
    try:
        app(prog_name="keras-vlad")
    except (KerasVladError, OSError, MemoryError) as error:
        logger.error(f"Error: {str(error) or 'Out of memory.'}")
        sys.exit(1)
    except ModuleNotFoundError as error:
        logger.error(
            f"Error: this needs {error.name}, which a serving install omits. Install all of keras-vlad."
        )
        sys.exit(1)
    except SystemExit as exit_error:
        if exit_error.code == 130:
            logger.error("Interrupted. Existing files are unchanged. Rerun `train` or `index` to resume.")
        raise
    finally:
        gc.freeze()  # Skips the garbage collection at exit.


def _print_version(requested: bool) -> None:
    if requested:
        from importlib.metadata import version

        print(f"keras-vlad {version('keras-vlad')}")
        sys.exit(0)
