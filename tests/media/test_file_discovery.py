import os
import re

import pytest

from keras_vlad.core.errors import InputError
from keras_vlad.media.file_discovery import get_natural_sort_key, group_by_subdirectory, list_images


def create_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()


def list_relative_paths(directory):
    return [image.relative_to(directory).as_posix() for image in list_images(directory)]


def test_lists_only_images_sorted(tmp_path):
    images = ["B.JPG", "a b/東京.HEIC", "a/z.png", "album.jpg/1.tif", "é.webp"]
    create_files(tmp_path, *images, "._B.JPG", "Thumbs.db", "notes.txt", ".cache/a.jpg", "@eaDir/a.jpg")
    assert list_relative_paths(tmp_path) == images
    groups = group_by_subdirectory(tmp_path, list_images(tmp_path))
    assert {name: len(group) for name, group in groups.items()} == {"": 2, "a": 1, "a b": 1, "album.jpg": 1}


def test_symlinks_are_followed_once(tmp_path):
    create_files(tmp_path, "images/real/a.jpg", "elsewhere/b.jpg")
    directory = tmp_path / "images"
    links = {"alias": "real", "real/loop": "..", "out": "../elsewhere", "c.jpg": "real/a.jpg", "self": "self"}
    for name, target in links.items():
        (directory / name).symlink_to(target)
    assert list_relative_paths(directory) == ["c.jpg", "out/b.jpg", "real/a.jpg"]


def test_missing_or_empty_directory_raises(tmp_path):
    with pytest.raises(InputError, match="Cannot read the directory"):
        list_images(tmp_path / "unmounted", allow_empty=True)
    with pytest.raises(InputError, match="No images"):
        list_images(tmp_path)
    assert list_images(tmp_path, allow_empty=True) == []


def test_skipped_files_are_counted(tmp_path, captured_logs):
    create_files(tmp_path, "a.avif", "a.CR2", "sub/b.cr2", "c.mp4", "images.csv", ".DS_Store")
    assert list_relative_paths(tmp_path) == ["a.avif"]
    assert re.search(r"Skipped 3 of the files .*: 2 \.cr2, 1 \.mp4", captured_logs())


def test_file_system_with_zero_inodes(tmp_path, monkeypatch):
    create_files(tmp_path, "a/1.jpg", "b/1.jpg")
    (tmp_path / "b/loop").symlink_to("..")
    real_stat = os.stat

    def stat(*arguments, **options):
        mode, _, *rest = real_stat(*arguments, **options)
        return os.stat_result((mode, 0, *rest))

    monkeypatch.setattr(os, "stat", stat)
    assert list_relative_paths(tmp_path) == ["a/1.jpg", "b/1.jpg"]


def test_natural_order():
    expected = ["9.jpg", "10.jpg", "1305031102.175304.png", "1305031102.2.png", "v1.9.jpg", "v1.10.jpg"]
    assert sorted(expected[3:] + expected[:3], key=get_natural_sort_key) == expected
