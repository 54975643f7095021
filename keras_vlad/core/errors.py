"""User-facing exceptions. The CLI prints them without a traceback."""

import difflib
from collections.abc import Iterable


class KerasVladError(Exception):
    """Base class of the library's exceptions."""


class InputError(KerasVladError, ValueError):
    """An argument, file or directory is invalid."""


class ImageError(InputError):
    """One image is unusable. Functions that take `on_error` pass it to that callback and continue."""


class NoFaceError(ImageError):
    """An image or video was decoded, but contains no usable face."""


class ExportError(KerasVladError, RuntimeError):
    """A model cannot be converted, or the exported file fails the parity check."""


class DeviceError(KerasVladError, RuntimeError):
    """The requested device is unavailable."""


class TrainingError(KerasVladError, RuntimeError):
    """Training collapsed or diverged."""


def make_unknown_name_error(kind: str, name: str, valid_names: Iterable[str]) -> InputError:
    """Returns an error that lists `valid_names` and suggests the closest match to `name`."""
    names = list(valid_names)
    closest = difflib.get_close_matches(str(name), names, n=1)
    hint = f" Did you mean {closest[0]!r}?" if closest else ""
    return InputError(f"Unknown {kind} {name!r}.{hint} Choose from: {', '.join(names)}.")


def reject_options(reason: str, **options: object) -> None:
    """Raises `InputError` with `reason` and the CLI flags of the `options` that are not `None`, if any."""
    if flags := [f"--{name.replace('_', '-')}" for name, value in options.items() if value is not None]:
        raise InputError(f"{reason}. Leave out {' and '.join(flags)}.")
