"""The `.npz` file of a classic model: plain arrays and a JSON header, without pickles."""

import io
import json
import zipfile
import zlib
from typing import Any

import numpy as np

from keras_vlad.classic.aggregator import Aggregator
from keras_vlad.classic.bag_of_words import BagOfWords
from keras_vlad.classic.fisher import FisherVector
from keras_vlad.classic.vlad import VLAD
from keras_vlad.core.atomic_write import StrPath
from keras_vlad.core.errors import InputError, make_unknown_name_error
from keras_vlad.core.limits import MODEL_BYTES, check_file_size
from keras_vlad.numerics.whitening import WhiteningTransform

FORMAT_VERSION = 1
POOLINGS: dict[str, type[Aggregator]] = {"vlad": VLAD, "bow": BagOfWords, "fisher": FisherVector}


def get_fitted_arrays(estimator: Aggregator) -> dict[str, np.ndarray]:
    """Returns the fitted arrays of `estimator` and of its whitening, by name."""
    arrays = {name: value for name, value in vars(estimator).items() if isinstance(value, np.ndarray)}
    return arrays | (vars(estimator.whitening_) if estimator.whitening_ else {})


def serialize_estimator(estimator: Aggregator, metadata: dict[str, Any]) -> bytes:
    """Returns the `.npz` content for a fitted `estimator` and JSON-serializable `metadata`."""
    pooling = next(name for name, cls in POOLINGS.items() if isinstance(estimator, cls))
    header = {"format": FORMAT_VERSION, "pooling": pooling, "parameters": estimator.get_params()}
    header_json = json.dumps(header | {"about": metadata}, default=int)  # NumPy integers become `int`.
    file = io.BytesIO()
    np.savez(file, header=header_json, allow_pickle=False, **get_fitted_arrays(estimator))
    return file.getvalue()


def read_archive(path: StrPath) -> tuple[Aggregator, dict[str, Any]]:
    """Returns the estimator and the metadata that `serialize_estimator` encoded in the file at `path`."""
    check_file_size(path, MODEL_BYTES)
    try:
        # `ZipFile` rejects the `.npy` and pickle files that `np.load` would also try to read.
        with zipfile.ZipFile(path), np.load(path, allow_pickle=False) as archive:
            arrays = dict(archive)
        header = json.loads(str(arrays.pop("header")))
        version = header["format"]
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, ValueError, MemoryError) as error:
        raise InputError(
            f"{path} is not a classic model, or is truncated. Copy it again, or create one with "
            "`keras-vlad train vlad_sift`."
        ) from error
    if version != FORMAT_VERSION:
        raise InputError(f"{path} has format {version}, expected {FORMAT_VERSION}. Upgrade keras-vlad.")
    if header["pooling"] not in POOLINGS:
        raise make_unknown_name_error(f"pooling in {path}:", header["pooling"], POOLINGS)
    estimator = POOLINGS[header["pooling"]](**header["parameters"])
    is_whitened = "kernel" in arrays
    estimator.whitening_ = WhiteningTransform(arrays["kernel"], arrays["bias"]) if is_whitened else None
    for name in arrays.keys() & {"centres_", "origins_", "idf_", "variances_", "priors_"}:
        setattr(estimator, name, arrays[name])
    return estimator, header["about"]
