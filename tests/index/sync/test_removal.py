"""A removal leaves no data in the index's files, wherever it is interrupted."""

import itertools
import os
import shutil

import faiss
import numpy as np
import pytest

from keras_vlad import Index, Item
from keras_vlad.index.extraction.extractor import EntryFeatures
from keras_vlad.index.storage.columns import Column
from keras_vlad.workflows.remove import remove_entries
from tests.references import l2_normalize

GALLERY_VECTORS = l2_normalize(np.random.default_rng(0).normal(size=(400, 32))).astype(np.float32)
VECTORS = l2_normalize(np.random.default_rng(0).normal(size=(300, 8))).astype(np.float32)


def save_gallery(directory, entry_count, *, compress):
    """Saves an index in which entry 2 is Ada's, and returns the byte strings that belong to her."""
    index = Index(dim=8)
    items = [Item(f"/images/{entry_id}.jpg", person=f"person {entry_id}") for entry_id in range(entry_count)]
    items[2] = Item("/images/portrait.jpg", person="Ada Lovelace")
    index.add(
        [EntryFeatures(VECTORS[entry_id], b"local-%d-" % entry_id) for entry_id in range(entry_count)], items
    )
    if compress:
        index.compress()
    index.save(directory)
    patterns = [b"Ada Lovelace", b"portrait", b"local-2-", index.store.descriptors.read()[2].tobytes()]
    return patterns + ([get_projection(directory).tobytes()] if compress else [])


def get_projection(directory):
    (path,) = directory.glob("compressed-*.bin")
    codes = faiss.deserialize_index(np.fromfile(path, np.uint8))
    transform = faiss.downcast_VectorTransform(codes.chain.at(0))
    return faiss.vector_to_array(transform.A).reshape(transform.d_out, transform.d_in)


def find_patterns(directory, patterns):
    contents = [path.read_bytes() for path in directory.rglob("*") if path.is_file()]
    return [pattern for pattern in patterns if any(pattern in content for content in contents)]


def read_state(directory):
    files = (path for path in directory.rglob("*") if path.is_file() and path.name != "lock")
    return frozenset((path.relative_to(directory), path.read_bytes()) for path in files)


def snapshot_removal(directory, snapshot_directory):
    """Removes Ada, and copies `directory` before each file operation, as a kill would leave it."""
    snapshots, numbers, is_copying = [], itertools.count(), False

    def wrap(function):
        def call(*arguments, **keywords):
            nonlocal is_copying
            if not is_copying:
                is_copying = True
                snapshots.append(shutil.copytree(directory, snapshot_directory / str(next(numbers))))
                is_copying = False
            return function(*arguments, **keywords)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("fsync", "replace", "unlink"):
            patch.setattr(os, name, wrap(getattr(os, name)))
        for name in ("write", "erase"):
            patch.setattr(Column, name, wrap(getattr(Column, name)))
        assert remove_entries(directory, person="Ada Lovelace") == 1
    return {read_state(snapshot): snapshot for snapshot in [*snapshots, directory]}.values()


@pytest.mark.parametrize(("entry_count", "compress"), [(4, False), (20, False), (300, True)])
def test_next_write_completes_removal_killed_at_any_point(tmp_path, entry_count, compress):
    patterns = save_gallery(tmp_path / "index", entry_count, compress=compress)
    assert find_patterns(tmp_path / "index", patterns) == patterns
    incomplete_count = 0
    for snapshot in snapshot_removal(tmp_path / "index", tmp_path / "snapshots"):
        if len(Index.open(snapshot)) < entry_count:  # The removal is committed, so any save completes it.
            incomplete_count += bool(find_patterns(snapshot, patterns))
            saved_copy = shutil.copytree(snapshot, tmp_path / "saved" / snapshot.name)
            Index.open(saved_copy).save(saved_copy)
            assert not find_patterns(saved_copy, patterns)
        remove_entries(snapshot, person="Ada Lovelace")
        assert not find_patterns(snapshot, patterns)
        store = Index.open(snapshot).store
        expected = np.delete(VECTORS[:entry_count], 2, axis=0)
        np.testing.assert_allclose(store.descriptors.take(store.get_entry_ids()), expected, atol=1e-6)
        assert bool(store.compressed) == compress
    assert incomplete_count >= 3


def test_retry_completes_removal_without_exclusion(tmp_path):
    patterns = save_gallery(tmp_path, 20, compress=False)
    store = Index.open(tmp_path).store
    store.drop([2])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Column, "erase", lambda *arguments: None)
        store.commit(tmp_path)
    assert find_patterns(tmp_path, patterns) == patterns
    assert remove_entries(tmp_path, person="Ada Lovelace") == 0
    assert not find_patterns(tmp_path, patterns)


def test_compression_after_removal_equals_fresh_compression(tmp_path):
    for name, first_id in (("removed", 0), ("fresh", 10)):
        index = Index(dim=8)
        index.add(VECTORS[first_id:], [*map(str, range(first_id, 300))])
        index.compress()
        index.save(tmp_path / name)
    remove_entries(tmp_path / "removed", [*map(str, range(10))])
    actual, expected = (next((tmp_path / name).glob("compressed-*")) for name in ("removed", "fresh"))
    assert actual.read_bytes() == expected.read_bytes()


def test_compression_is_dropped_when_too_few_vectors_remain(tmp_path, captured_logs):
    save_gallery(tmp_path, 256, compress=True)
    remove_entries(tmp_path, person="Ada Lovelace")
    assert "no longer compressed" in captured_logs() and not list(tmp_path.glob("compressed-*"))
    assert Index.open(tmp_path).search(VECTORS[7]).matches[0].person == "person 7"


def read_all_bytes(directory):
    return b"".join(path.read_bytes() for path in directory.rglob("*") if path.is_file())


def create_gallery(count):
    index = Index(dim=32)
    for entry_id in range(count):
        item = Item(f"/images/image-{entry_id}.jpg", 51 + entry_id / 977, 0.0, person=f"person-{entry_id}-")
        index.add(EntryFeatures(GALLERY_VECTORS[entry_id], b"local-%d-" % entry_id), item)
    return index


@pytest.mark.parametrize("state", ["small", "large", "compressed", "unsaved", "saved elsewhere"])
def test_remove_erases_person_from_all_files(tmp_path, state):
    index, directory = create_gallery(4 if state == "small" else 300), tmp_path / "index"
    patterns = [
        b"person-2-",
        b"image-2.",
        b"local-2-",
        repr(51 + 2 / 977).encode(),
        index.store.descriptors.read()[2].tobytes(),
    ]
    if state == "compressed":
        index.compress()
    if state != "unsaved":
        index.save(tmp_path / "first" if state == "saved elsewhere" else directory)
        assert all(pattern in read_all_bytes(tmp_path) for pattern in patterns)
    count = len(index)
    assert index.remove(person="person-2-") == 1
    index.save(directory)
    assert not any(pattern in read_all_bytes(directory) for pattern in patterns)
    reopened = Index.open(directory)
    assert len(reopened) == count - 1 and reopened.search(GALLERY_VECTORS[2]).matches[0].score < 0.9
    (match,) = reopened.search(GALLERY_VECTORS[3], top=1).matches
    assert (match.person, reopened.store.local_features.take(np.array([match.row]))) == (
        "person-3-",
        [b"local-3-"],
    )


def test_remove_erases_uncommitted_trailing_data(tmp_path):
    create_gallery(20).save(tmp_path)
    with next(tmp_path.glob("records-*")).open("ab") as file:
        file.write(b'{"person": "person-2-"}')
    index = Index.open(tmp_path)
    index.remove(person="person-2-")
    index.save(tmp_path)
    assert b"person-2-" not in read_all_bytes(tmp_path)


def test_cli_removes_files_and_directories_and_rejects_unknown_path(cli, build_index, image_paths, tmp_path):
    (tmp_path / "images/more").mkdir()
    for image_path in image_paths[:2]:
        image_path.rename(tmp_path / "images/more" / image_path.name)
    build_index()
    assert (
        "not in the index"
        in cli("remove", "index", image_paths[2], "images/mo", cwd=tmp_path, fails=True).stderr
    )
    assert (
        "Removed 3"
        in cli("remove", "index", f"images/{image_paths[2].name}", "images/more", cwd=tmp_path).stdout
    )
    assert [record["path"] for record in Index.open(tmp_path / "index").store.iter_records()] == [
        *map(str, image_paths[3:])
    ]
