import os
import zipfile
from dataclasses import replace
from importlib import import_module

import h5py
import numpy as np
import pytest
import scipy.io

from keras_vlad.core import limits
from keras_vlad.core.errors import InputError
from keras_vlad.core.limits import Limit, check_file_size, check_limit

ZEROS = np.zeros(100_000)  # 800,000 bytes.


def test_limit_is_inclusive_and_error_is_complete():
    limit = Limit(1000, "lines", "Split it.")
    check_limit("a.csv", 1000, limit)
    with pytest.raises(InputError) as error:
        check_limit("a.csv", 1001, limit)
    assert str(error.value) == "a.csv is too large: 1,001 lines, and the limit is 1,000. Split it."


def write_hdf5(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("layer/a", data=ZEROS, compression="gzip")
        file.create_dataset("b", data=ZEROS, compression="gzip")


@pytest.mark.parametrize(
    ("name", "write_file"),
    [
        ("a.npz", lambda path: np.savez_compressed(path, a=ZEROS, b=ZEROS)),
        ("a.mat", lambda path: scipy.io.savemat(path, {"a": ZEROS, "b": ZEROS}, do_compression=True)),
        ("a.h5", write_hdf5),
    ],
)
def test_decompressed_size_is_checked(tmp_path, name, write_file):
    write_file(path := tmp_path / name)
    check_file_size(path, Limit(1_601_000, "bytes", ""))
    with pytest.raises(InputError, match=r"decompressed content of .* 1,600,\d{3} bytes"):
        check_file_size(path, Limit(1_599_999, "bytes", ""))


@pytest.mark.parametrize(
    ("reader", "limit_name"),
    [
        ("classic.serialization:read_archive", "MODEL_BYTES"),
        ("zoo.loading:load", "MODEL_BYTES"),
        ("zoo.state_dict:StateDict", "CHECKPOINT_BYTES"),
        ("runtime.export_metadata:open_exported_file", "ONNX_BYTES"),
        ("faces.yunet:YuNet", "DETECTOR_BYTES"),
        ("data.identity_dataset:_read_npz", "VECTOR_BYTES"),
        ("data.geo.gpx:read_gpx_points", "TRACK_BYTES"),
        ("workflows.loops:_read_table", "TABLE_BYTES"),
    ],
)
def test_reader_checks_size_before_parsing(tmp_path, monkeypatch, reader, limit_name):
    module_name, function_name = reader.split(":")
    module = import_module(f"keras_vlad.{module_name}")
    monkeypatch.setattr(module, limit_name, replace(getattr(limits, limit_name), maximum=1000))
    with zipfile.ZipFile(path := tmp_path / "input.bin", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("member", bytes(5000))
    with pytest.raises(InputError, match=r"input\.bin is too large: 5,000 bytes, and the limit is 1,000"):
        getattr(module, function_name)(path)
    os.truncate(path, 1001)
    with pytest.raises(InputError, match=r"input\.bin is too large: 1,001 bytes"):
        getattr(module, function_name)(path)
