import os
from dataclasses import replace

import pytest
from PIL import Image

from keras_vlad.core import limits
from keras_vlad.core.errors import InputError
from keras_vlad.data import places
from keras_vlad.data.geo.geotags import read_geotags
from keras_vlad.data.tabular import reader
from keras_vlad.data.tabular.reader import read_token_lines


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_line_limit_is_inclusive(tmp_path, monkeypatch, newline):
    monkeypatch.setattr(reader, "TABLE_LINES", replace(limits.TABLE_LINES, maximum=3))
    (path := tmp_path / "a.csv").write_text("path\na\nb\n", newline=newline)
    assert reader.read_table(path, {"path": ["path"]}, required=["path"]).rows == [["a"], ["b"]]
    path.write_text("path\na\nb\nc", newline=newline)
    with pytest.raises(InputError, match="4 lines, and the limit is 3"):
        reader.read_table(path, {"path": ["path"]}, required=["path"])
    with pytest.raises(InputError, match="4 lines, and the limit is 3"):
        next(read_token_lines(path))


def test_padded_cells_count_toward_limit(tmp_path):
    (path := tmp_path / "a.csv").write_text("path" + ",c" * 999 + "\n" + "a\n" * 60_000)
    with pytest.raises(InputError, match="60,001,000 cells"):
        reader.read_table(path, {"path": ["path"]}, required=["path"])


def test_oversized_benchmark_mat_is_rejected(tmp_path):
    (path := tmp_path / "pitts.mat").touch()
    os.truncate(path, limits.BENCHMARK_MAT_BYTES.maximum + 1)
    with pytest.raises(InputError, match="250,000,001 bytes"):
        places(path)


def test_oversized_sidecar_warns_and_keeps_image(tmp_path, captured_logs):
    Image.new("RGB", (8, 8)).save(path := tmp_path / "a.jpg")
    (tmp_path / "a.xmp").write_bytes(bytes(limits.XMP_BYTES.maximum + 1))
    assert [(item.path, item.latitude) for item in read_geotags([path])] == [(str(path), None)]
    assert "a.xmp is too large: 32,000,001 bytes" in captured_logs()
