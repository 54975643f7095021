import shutil
import stat
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
from matplotlib.figure import Figure

from keras_vlad import Index, KerasVladError
from keras_vlad.core import output_guard
from keras_vlad.core.output_guard import check_output, write_output
from keras_vlad.workflows.embed import embed_folder
from keras_vlad.workflows.plots.figure_io import save_figure
from tests.streets import render_view, save_image, write_street

STORED = Path(__file__).parents[1] / "stored"
KINDS = [kind for kind in vars(output_guard).values() if isinstance(kind, output_guard.OutputKind)]


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.name)
def test_user_files_are_never_replaced(kind, tmp_path):
    image, name = save_image(tmp_path / "image.jpg", render_view(0)), f"out{(*kind.suffixes, '.txt')[0]}"
    (tmp_path / "notes").write_text("user notes\n")
    np.save(tmp_path / "user.npy", np.eye(3, dtype="float32"))
    np.savez(tmp_path / "user.npz", header=np.eye(3))
    for user_file in ("image.jpg", "notes", "user.npy", "user.npz"):
        shutil.copy(tmp_path / user_file, tmp_path / name)
        with pytest.raises(KerasVladError, match="is not replaced"):
            check_output(tmp_path / name, kind)
    (tmp_path / name).unlink()
    (tmp_path / name).symlink_to(image)
    for path in (tmp_path / name, tmp_path):
        with pytest.raises(KerasVladError, match="is not replaced"):
            check_output(path, kind)


@pytest.mark.parametrize(
    ("file", "kind"),
    [
        ("places.keras", output_guard.KERAS_MODEL),
        ("places.onnx", output_guard.ONNX_MODEL),
        ("classic.npz", output_guard.CLASSIC_MODEL),
        ("places.checkpoint", output_guard.CHECKPOINT),
    ],
)
def test_previous_output_is_replaceable_unless_it_is_an_input(file, kind):
    check_output(STORED / file, kind)
    with pytest.raises(KerasVladError, match="one of the inputs"):
        check_output(STORED / file, kind, inputs=[None, STORED / ".." / "stored" / file])


@pytest.mark.parametrize("suffix", output_guard.FIGURE.suffixes)
def test_replaced_figure_keeps_its_permissions(suffix, tmp_path):
    path = tmp_path / f"figure{suffix}"
    for _ in range(2):
        with write_output(path, output_guard.FIGURE) as temporary_path:
            save_figure(Figure(), temporary_path)
        mode = stat.S_IMODE(path.stat().st_mode)
        path.chmod(0o600)
    assert mode == 0o600


def test_only_generated_descriptor_files_are_replaced(tmp_path):
    write_street(tmp_path / "images", range(2))
    for name in ("d.npy", "d.h5") * 2:
        embed_folder(STORED / "classic.npz", tmp_path / "images", tmp_path / name)
    assert np.load(tmp_path / "d.npy", mmap_mode="r").shape == (2, 6)
    with h5py.File(tmp_path / "d.h5", "w") as features:
        features["keypoints"] = np.eye(3)
    with pytest.raises(KerasVladError, match="is not replaced"):
        embed_folder(STORED / "classic.npz", tmp_path / "images", tmp_path / "d.h5")


def test_omitted_output_argument_overwrites_no_input(cli, tmp_path):
    images = write_street(tmp_path / "images", range(3))
    Index.build(STORED / "classic.npz", tmp_path / "images", tmp_path / "map")
    before = {path: path.read_bytes() for path in (*images, tmp_path / "map/index.json")}
    cli("search", tmp_path / "map", "--report", *images, fails=True)
    for out in (images[0], tmp_path / "map/index.json"):
        cli("pairs", tmp_path / "map", "--out", out, fails=True)
    assert before == {path: path.read_bytes() for path in before}


def test_write_removes_stale_temporaries_and_keeps_locked_ones(tmp_path):
    script = (
        "import os, sys; from keras_vlad.core.atomic_write import atomic_write\n"
        "with atomic_write(sys.argv[1]) as path: path.write_text('partial'); os._exit(1)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "killed.txt"], check=False)
    assert len(list(tmp_path.iterdir())) == 1
    with write_output(tmp_path / "a.txt", output_guard.PAIR_LIST) as outer_path:
        with write_output(tmp_path / "b.txt", output_guard.PAIR_LIST) as inner_path:
            inner_path.touch()
        outer_path.touch()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.txt", "b.txt"]
