"""The list of image pairs that hloc and COLMAP match."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from keras_vlad.core.atomic_write import StrPath
from keras_vlad.core.errors import InputError
from keras_vlad.core.log import log_info, log_warning
from keras_vlad.core.output_guard import PAIR_LIST, write_output
from keras_vlad.core.progress import create_progress_bar
from keras_vlad.data.item import Item
from keras_vlad.data.reader import read_items
from keras_vlad.index.calibration.ground_truth import compute_metric_positions
from keras_vlad.index.index import Index
from keras_vlad.index.pair_graph import compute_component_sizes, find_spatial_neighbors, select_top_candidates
from keras_vlad.index.search.knn import search_knn
from keras_vlad.index.storage.relocation import resolve_record
from keras_vlad.index.storage.store import Record, Store
from keras_vlad.index.sync.file_state import is_within
from keras_vlad.media.image_loading import load_image
from keras_vlad.media.resize import ResizeRule

_HLOC_SUFFIXES = (".jpg", ".png", ".jpeg", ".JPG", ".PNG")
_STORED_BATCH_SIZE = 1024
_EMBEDDING_BATCH_SIZE = 32


def write_pairs(
    index: Index,
    out: StrPath,
    *,
    queries: StrPath | None = None,
    top: int = 20,
    gps: int | None = None,
    turns: bool = False,
    root: StrPath | None = None,
) -> int:
    """Writes `<query> <match>` lines, grouped by query and best first, and returns the pair count.

    Args:
        index: The index of the database images.
        out: The output text file.
        queries: A directory or table of images to pair with the database. Defaults to the database itself.
        top: The number of most similar images per query. With 0, only positions are used.
        gps: The number of additional spatial neighbors per query. Defaults to `top // 2`, or 20 if `top=0`.
        turns: Whether to also search each query rotated by 90, 180 and 270 degrees.
        root: The directory that names are relative to. Defaults to the common ancestor of all sources.
    """
    if top < 0 or (gps or 0) < 0 or top == gps == 0:
        raise InputError(f"--top and --gps cannot be negative, nor both 0. Received: {top=}, {gps=}")
    store = index.store
    if len(store) < (1 if queries else 2):
        raise InputError(f"The index has too few entries to form a pair: {len(store)}.")
    with write_output(out, PAIR_LIST, inputs=[queries]) as temporary_path:
        records = [resolve_record(record, store) for record in store.iter_records()]
        entries = [Item.from_record(record) for record in records]
        query_items = read_items(queries) if queries else []
        names = _get_pair_names([*entries, *query_items], root or _find_common_root(records, queries))
        query_paths = {item.path for item in query_items}
        is_database = np.array([item.path not in query_paths for item in entries])

        positions = compute_metric_positions([*entries, *query_items])
        if (gps or not top) and np.isnan(positions[:, 0]).all():
            raise InputError("--gps and --top 0 need images with positions, and these have none.")
        spatial = find_spatial_neighbors(
            np.where(is_database[:, None], positions[: len(entries)], np.nan),
            (top // 2 if top else 20) if gps is None else gps,
            positions[len(entries) :] if query_items else None,
        )
        items, offset = (query_items, len(entries)) if query_items else (entries, 0)
        similar = _find_similar(index, store, items, is_database, top, turns, stored=not query_items)
        pairs = []
        for i, (by_similarity, by_position) in enumerate(zip(similar, spatial, strict=True), offset):
            pairs += [(i, j) for j in dict.fromkeys(by_similarity + by_position)]
        pairs.sort(key=lambda pair: names[pair[0]])
        with temporary_path.open("w", encoding="utf-8", newline="\n") as file:
            file.writelines(f"{names[i]} {names[j]}\n" for i, j in pairs)
    sizes = [] if query_items else compute_component_sizes(np.array(pairs, int).reshape(-1, 2), len(names))
    if len(sizes) > 1:
        summary = ", ".join(map(str, sizes[:8])) + (", ..." if len(sizes) > 8 else "")
        log_warning(
            f"The pair graph has {len(sizes):,} connected components, of {summary} images, which cannot "
            "form one reconstruction. Increase --top or --gps, or add --turns."
        )
    return len(pairs)


def _find_common_root(records: Sequence[Record], queries: StrPath | None) -> str | None:
    """Returns the common ancestor of the source directories. Entries from `Index.add` have no source."""
    directories = {
        Path(source) if is_within(record["path"], Path(source)) else Path(source).parent
        for record in records
        if (source := record.get("source"))
    }
    if queries:
        path = Path(queries).resolve()
        directories.add(path if path.is_dir() else path.parent)
    return os.path.commonpath(directories) if directories else None


def _get_pair_names(items: Sequence[Item], root: StrPath | None) -> list[str]:
    """Returns the paths of `items` relative to `root`, after checking that hloc and COLMAP accept them."""
    if any(item.path is None or item.time is not None for item in items):
        raise InputError("Pairs need an image file per entry, and some are video frames or have no path.")
    names = [str(item.path) for item in items]
    if root:
        root = Path(root).resolve()
        names = [Path(os.path.relpath(n, root)).as_posix() if Path(n).is_absolute() else n for n in names]
    for name in names:
        if name.split() != [name] or name.startswith("#") or not name.isprintable():
            raise InputError(
                f"A name in a pair list must be UTF-8 without spaces or a leading #. Received: {name!r}. "
                "Rename the file, and run `keras-vlad index` again."
            )
    if root:
        log_info(f"Names are relative to {root}. Pass that directory to hloc or COLMAP, or set --root.")
    if unsupported := [name for name in names if not name.endswith(_HLOC_SUFFIXES)]:
        log_warning(
            f"Without an image list, hloc extracts only {', '.join(_HLOC_SUFFIXES)} files, so it would skip "
            f"{len(unsupported):,} of these images, such as {unsupported[0]}. Convert or list them."
        )
    return names


def _find_similar(
    index: Index, store: Store, items: list[Item], mask: np.ndarray, top: int, turns: bool, *, stored: bool
) -> Iterator[list[int]]:
    """Yields the indices of each item's `top` entries within `mask`. `stored` items are the entries."""
    if not top:
        yield from ([] for _ in items)
        return
    entry_ids = store.get_entry_ids()
    batch_size = _STORED_BATCH_SIZE if stored and not turns else _EMBEDDING_BATCH_SIZE
    is_allowed = np.isin(np.arange(len(store.descriptors)), entry_ids[mask])

    def is_candidate(query_indices: np.ndarray, ids: np.ndarray) -> np.ndarray:
        return is_allowed[ids] & (ids != self_ids[query_indices // (4 if turns else 1)])

    with create_progress_bar("Pairing", len(items)) as progress:
        for start in range(0, len(items), batch_size):
            batch = items[start : start + batch_size]
            self_ids = entry_ids[start : start + batch_size] if stored else np.full(len(batch), -1)
            queries = store.descriptors.take(self_ids).astype(np.float32) if stored else index.embed(batch)
            if turns:
                queries = np.hstack([queries[:, None], _embed_rotations(index, batch)]).reshape(-1, store.dim)
            scores, ids = search_knn(store, queries, top, candidate_filter=is_candidate)
            indices = np.searchsorted(entry_ids, ids).reshape(len(batch), -1)
            yield from select_top_candidates(scores.reshape(len(batch), -1), indices, top)
            progress.update(len(batch))


def _embed_rotations(index: Index, items: list[Item]) -> np.ndarray:
    """Returns `(items, 3, dim)` descriptors of the images rotated by 90, 180 and 270 degrees."""
    rule = index.model.info.resize
    load_rule = rule and ResizeRule("limit", 2 * rule.height, 2 * rule.width)
    images = [load_image(item.photo, load_rule)[..., :: -1 if index.model.bgr else 1] for item in items]
    rotated = [np.ascontiguousarray(np.rot90(image, k)) for image in images for k in (1, 2, 3)]
    return index.embed(rotated).reshape(len(items), 3, -1)
