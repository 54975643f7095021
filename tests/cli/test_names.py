"""Names reach the output intact, whatever the stream's encoding."""

import json
import os

import numpy as np
import pytest

from keras_vlad import Index, classic
from keras_vlad.core.quoting import quote_name
from tests.streets import render_view, write_street

NAMES = ['"quoted".jpg', "a\nb.jpg", "c\u2028d.jpg", os.fsdecode(b"latin\xe9.jpg"), "Łódź.jpg"]
LEGACY_PIPE = {
    "env": os.environ | {"PYTHONIOENCODING": "cp1252"},
    "encoding": "utf-8",
    "errors": "surrogateescape",
}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("names")
    for path, name in zip(write_street(directory / "images", range(0, 50, 10)), NAMES, strict=True):
        path.rename(path.with_name(name))
    model = classic.build("vlad_sift", clusters=16, image_size=(48, 64)).adapt(
        [*map(render_view, range(900, 920))]
    )
    model.save(directory / "model.npz")
    Index.build(model, directory / "images", directory / "index")
    return directory


def test_search_prints_and_writes_names_outside_the_code_page(directory, cli):
    queries, report_path = [directory / "images" / name for name in NAMES[-2:]], directory / "Łódź.html"
    result = cli("search", directory / "index", *queries, "--report", report_path, **LEGACY_PIPE)
    assert all(result.stdout.count(str(query)) >= 2 for query in queries)  # As the query and as its match.
    assert f"Wrote {report_path}" in result.stderr
    assert all(name in report_path.read_text("utf-8") for name in ("Łódź.jpg", r"latin\udce9.jpg"))


def test_json_round_trips_every_name(directory, cli):
    queries = [str(directory / "images" / name) for name in NAMES]
    lines = cli("search", directory / "index", *queries, "--json", **LEGACY_PIPE).stdout.splitlines()
    assert [json.loads(line)["matches"][0]["path"] for line in lines] == queries


def test_embed_prints_one_line_per_descriptor(directory, cli):
    output_path = directory / "descriptors.npy"
    result = cli(
        "embed", directory / "model.npz", directory / "images", "--out", output_path, "--names", **LEGACY_PIPE
    )
    assert [
        json.loads(line) if line.startswith('"') else line for line in result.stdout.splitlines()
    ] == NAMES
    assert len(np.load(output_path)) == len(NAMES)
    assert "JSON strings" in result.stderr


@pytest.mark.parametrize("separator", "\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029")
def test_every_line_separator_is_quoted(separator):
    for name in f"a{separator}b", f"a{separator}":
        (line,) = quote_name(name).splitlines()
        assert json.loads(line) == name
