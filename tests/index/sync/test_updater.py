import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from keras_vlad import Index, classic
from keras_vlad.core.errors import InputError
from keras_vlad.index.storage.manifest import acquire_write_lock
from tests.streets import render_view, save_image, write_street


def get_paths(index):
    return sorted(Path(record["path"]) for record in index.store.iter_records())


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_update_adds_replaces_and_drops_entries(build_index, image_paths, tmp_path, captured_logs):
    build_index()
    assert "12 to add, about 391kB" in captured_logs()
    image_paths[0].unlink()
    save_image(image_paths[1], render_view(50))
    (added,) = write_street(tmp_path / "images/more", [60])
    index = build_index()
    assert "2 to add" in captured_logs()
    assert get_paths(index) == sorted([*image_paths[1:], added])
    assert [index.search(render_view(place_index)).matches[0].path for place_index in (50, 60)] == [
        str(image_paths[1]),
        str(added),
    ]
    assert [index.search(render_view(place_index)).verdict for place_index in (0, 1)] == [
        "unknown",
        "unknown",
    ]


def test_missing_or_unmounted_directory_keeps_entries(build_index, image_paths, tmp_path):
    linked_paths = write_street(tmp_path / "disk", [20])
    (tmp_path / "images/linked").symlink_to(tmp_path / "disk")
    build_index()
    (tmp_path / "disk").rename(tmp_path / "unplugged")
    assert get_paths(build_index()) == [*image_paths, tmp_path / "images/linked" / linked_paths[0].name]
    expected_files = read_files(tmp_path / "index")
    shutil.rmtree(tmp_path / "images")
    with pytest.raises(InputError, match="no file or directory"):
        build_index()
    (tmp_path / "images").mkdir()
    with pytest.raises(InputError, match="No images"):
        build_index()
    assert read_files(tmp_path / "index") == expected_files


def test_second_source_is_appended(build_index, image_paths, tmp_path):
    build_index()
    other_paths = write_street(tmp_path / "images2", [30, 31])
    assert get_paths(build_index("images2")) == image_paths + other_paths


def test_corrupt_image_is_logged_and_blank_image_never_matches(build_index, image_paths, captured_logs):
    image_paths[3].write_bytes(image_paths[3].read_bytes()[:200])
    save_image(image_paths[4], np.zeros((96, 128, 3), np.uint8))
    index, text = build_index(), captured_logs()
    assert image_paths[3].name in text and image_paths[4].name in text
    assert {match.path for match in index.search(image_paths[5], top=99, verify=False).matches} == {
        *map(str, image_paths[:3] + image_paths[5:])
    }
    blank, broken = index.search_all([image_paths[4], image_paths[3]])
    assert blank.matches == broken.matches == () and image_paths[3].name in broken.error


def test_positions_are_read_from_names_exif_and_tables(build_index, image_paths, tmp_path):
    from PIL import ExifTags, Image

    exif = Image.Exif()
    exif[ExifTags.IFD.GPSInfo] = {1: "S", 2: (33.0, 30.0, 0.0), 3: "E", 4: (151.0, 15.0, 0.0)}
    tagged = save_image(tmp_path / "images/tagged.jpg", render_view(40), exif=exif)
    index = build_index()
    assert index.search(tagged).matches[0].position == {"latitude": -33.5, "longitude": 151.25}
    # Easting 500,000 is the middle of zone 30, at 3 degrees west.
    expected = {"latitude": 51.4512, "longitude": -3, "easting": 500000, "northing": 5700000}
    assert index.search(image_paths[0]).matches[0].position == pytest.approx(expected, abs=1e-4)
    for latitude in (10, 11):
        (tmp_path / "list.csv").write_text(f"path,lat,lon\nimages/tagged.jpg,{latitude},20\n")
        assert build_index("list.csv").search(tagged).matches[0].position == {
            "latitude": latitude,
            "longitude": 20,
        }


def test_different_model_of_same_dimension_is_rejected(build_index, image_paths, tmp_path):
    build_index()
    expected_files = read_files(tmp_path / "index")
    other = classic.build("vlad_sift", clusters=16, image_size=(48, 64)).adapt(image_paths)
    with pytest.raises(InputError, match="another model"):
        Index.build(other, tmp_path / "images", tmp_path / "index")
    assert read_files(tmp_path / "index") == expected_files
    other.save(tmp_path / "index/model.npz")
    with pytest.raises(InputError, match="not the model that built"):
        Index.open(tmp_path / "index").search(image_paths[0])


def test_empty_index_accepts_another_model(build_index, image_paths, tmp_path):
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken/image.jpg").touch()
    with pytest.raises(InputError, match="None of the images"):
        Index.build("vlad_orb", tmp_path / "broken", tmp_path / "index")
    assert Index.open(tmp_path / "index").search(image_paths[0]).matches == ()
    assert build_index().search(image_paths[0]).matches[0].path == str(image_paths[0])


def test_update_repairs_truncated_model(build_index, image_paths, tmp_path):
    build_index()
    os.truncate(tmp_path / "index/model.npz", 500)
    with pytest.raises(InputError, match="truncated"):
        Index.open(tmp_path / "index").search(image_paths[0])
    assert build_index().search(image_paths[0]).matches[0].path == str(image_paths[0])


def test_second_writer_and_non_index_directory_are_rejected(build_index, model, image_paths, tmp_path):
    with acquire_write_lock(tmp_path / "index"), pytest.raises(InputError, match="Another process"):
        build_index()
    with pytest.raises(InputError, match="holds other files"):
        Index.build(model, tmp_path / "images", tmp_path / "images")
    assert sorted((tmp_path / "images").iterdir()) == image_paths


def test_insufficient_disk_space_fails_before_embedding(build_index, image_paths, monkeypatch):
    usage = shutil.disk_usage(image_paths[0])._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(InputError, match=r"342kB required, 1\.00kB free"):
        build_index(float16=True)


@pytest.mark.skipif(os.geteuid() == 0, reason="root writes everywhere")
def test_read_only_index_is_searchable_but_not_writable(build_index, image_paths, tmp_path):
    build_index()
    for path in (*(tmp_path / "index").iterdir(), tmp_path / "index"):
        path.chmod(0o555)
    assert Index.open(tmp_path / "index").search(image_paths[0]).matches
    with pytest.raises(InputError, match="Cannot write"):
        build_index()
    (tmp_path / "index").chmod(0o755)


def test_full_disk_keeps_committed_entries(build_index, cli, model_file, tmp_path):
    image_paths = write_street(tmp_path / "images", range(2 * os.cpu_count() + 8))
    limit = 8192 * (len(image_paths) - 2)
    result = cli(
        *("index", model_file, tmp_path / "images", "--out", tmp_path / "index"),
        fails=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
    )
    assert "run again to resume" in result.stderr
    assert 0 < len(Index.open(tmp_path / "index")) < len(image_paths)
    assert get_paths(build_index()) == image_paths


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT])
def test_killed_update_opens_and_resumes(build_index, model, model_file, tmp_path, signal_number):
    image_paths, out = write_street(tmp_path / "images", range(os.cpu_count() + 10)), tmp_path / "index"
    # The last image is delayed, so the update is still running when the signal arrives.
    script = f"""
import signal, time, keras_vlad.cli, keras_vlad.classic
signal.signal(signal.SIGINT, signal.default_int_handler)
stream = keras_vlad.classic.ImageModel.stream_outputs
def delay_last(self, images, names, **options):
    for image, result in zip(images, stream(self, images, names, **options)):
        time.sleep(60 * (image == {str(image_paths[-1])!r}))
        yield result
keras_vlad.classic.ImageModel.stream_outputs = delay_last
keras_vlad.cli.main()
"""
    command = [sys.executable, "-c", script, "index", model_file, tmp_path / "images", "--out", out]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not ((out / "index.json").exists() and len(Index.open(out))):
            time.sleep(0.02)
        process.send_signal(signal_number)
        stderr = process.stderr.read()
    assert process.returncode and "Traceback" not in stderr
    assert ("run the same command to resume" in stderr) == (signal_number == signal.SIGINT)
    assert Index.open(out).search(image_paths[0]).matches[0].path == str(image_paths[0])
    index = build_index()
    assert get_paths(index) == image_paths
    np.testing.assert_allclose(index.store.descriptors.read(), model.embed(image_paths), atol=1e-6)


def test_cli_indexes_searches_and_writes_report(cli, model_file, tmp_path):
    write_street(tmp_path / "map", range(20))
    write_street(tmp_path / "queries", range(10, 50), step=1)
    known, unknown = (
        save_image(tmp_path / "<b>.png", render_view(3)),
        save_image(tmp_path / "new.png", render_view(77)),
    )
    cli(
        "index",
        model_file,
        "map",
        "--out=index",
        "--calibrate=queries",
        "--false-accept-rate=0.05",
        cwd=tmp_path,
    )
    moved = (tmp_path / "index").rename(tmp_path / "moved")
    result = cli("search", moved, known, unknown, "--json", "--top=1", "--report", tmp_path / "page.html")
    first, second = map(json.loads, result.stdout.splitlines())
    (match,) = first["matches"]
    assert (first["query"], first["verdict"], match["position"]["easting"]) == (str(known), "match", 500300)
    assert match["score"] == pytest.approx(1, abs=1e-5) and Path(match["path"]).exists()
    assert (second["verdict"], second["matches"], len(second["rejected"])) == ("unknown", [], 1)
    page = (tmp_path / "page.html").read_text()
    assert page.count('src="data:image/jpeg') == 4 and "&lt;b&gt;.png" in page and "http:" not in page
