"""Face templates and their evaluation protocols, from IJB-B, IJB-C, LFW or any labeled faces."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from keras_vlad.core.atomic_write import StrPath
from keras_vlad.core.errors import InputError
from keras_vlad.data.deduplication import remove_duplicates
from keras_vlad.data.identity_dataset import Identities, identities
from keras_vlad.data.sources import list_files_by_suffix, require_existing_path, require_single_path
from keras_vlad.data.tabular.reader import (
    find_image_root,
    make_line_error,
    open_text,
    read_table,
    read_token_lines,
)
from keras_vlad.media.crops import AlignedFace

_IJB_SUFFIX = "face_tid_mid.txt"
_SUBJECT_ALIASES = {"template": ("templateid", "template", "tid"), "subject": ("subjectid", "subject", "sid")}
_LFW_DIRECTORIES = ("lfw", "lfw_funneled", "lfw-deepfunneled", "images")
_MAX_PAIRS = 16_000_000


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Templates:
    """Sets of faces of one person each, with an evaluation protocol, as returned by `data.templates`.

    Args:
        sets: The images, or the `(members, dim)` vectors, of each set.
        tracks: For each set, a track ID per member. The frames of one video share an ID.
        pairs: `(m, 2)` indices into `sets`, for 1:1 verification.
        is_genuine: `(m,)` booleans, `True` if a pair shows one person.
        folds: `(m,)` LFW fold of each pair.
        person_ids: `(sets,)` IDs, for 1:N identification.
        galleries: The set indices of each gallery. Empty without a 1:N protocol.
        probes: The set indices that are searched for in each gallery.
        names: The names of the people, if the source has them.
    """

    sets: list[list[StrPath] | np.ndarray]
    tracks: list[list[object]]
    pairs: np.ndarray
    is_genuine: np.ndarray
    folds: np.ndarray | None = None
    person_ids: np.ndarray | None = None
    galleries: tuple[np.ndarray, ...] = ()
    probes: np.ndarray | None = None
    names: Sequence[str] = ()

    def __len__(self) -> int:
        return len(self.sets)

    def __repr__(self) -> str:
        pair_count, genuine_count = len(self.pairs), self.is_genuine.sum()
        return f"Templates({len(self):,} sets, {pair_count:,} pairs, {genuine_count:,} of one person)"


def templates(
    source: StrPath | Identities, *, images: StrPath | None = None, keep_copies: bool = False
) -> Templates:
    """Loads a face benchmark, or builds one from labeled faces.

    Args:
        source: An IJB-B or IJB-C directory with `loose_crop` and `meta`; LFW's `pairs.txt` or its directory;
            or an input or result of `identities`, in which case each person's faces are split into two sets.
        images: The image directory, if it is not next to the lists.
        keep_copies: Whether labeled faces keep duplicate images, which inflate the scores.
    """
    if not isinstance(source, Identities):
        root = None if images is None else require_existing_path(images)
        if path := find_protocol_file(require_existing_path(source)):
            return _read_ijb(path, root) if path.name.lower().endswith(_IJB_SUFFIX) else _read_lfw(path, root)
        source = identities(source, images=root)
    return _build_templates(source if keep_copies else remove_duplicates(source))


def find_protocol_file(path: Path) -> Path | None:
    """Returns the IJB or LFW list that `path` is or contains, or `None`."""
    if path.is_dir():
        files = list_files_by_suffix(path / "meta", (_IJB_SUFFIX,))
        files = files or list_files_by_suffix(path, (_IJB_SUFFIX, "pairs.txt"))
        return require_single_path(files) if files else None
    return path if path.suffix.lower() == ".txt" else None


def _read_ijb(path: Path, image_root: Path | None) -> Templates:
    prefix = path.name[: -len(_IJB_SUFFIX)].lower()

    def find_lists(*suffixes: str) -> list[Path]:
        return list_files_by_suffix(path.parent, tuple(prefix + suffix for suffix in suffixes))

    lines = list(read_token_lines(path))
    for line_number, tokens in lines:
        if len(tokens) != 3 or not tokens[1].isdecimal():
            raise make_line_error(path, line_number, tokens, "image template_id media_id")
    names = [tokens[0] for _, tokens in lines]
    root = _resolve_image_root(path, names, image_root, ("loose_crop", "../loose_crop"))
    landmarks = _read_landmarks(find_lists("name_5pts_score.txt"))
    sets: dict[int, list[StrPath]] = {}
    tracks: dict[int, list[object]] = {}
    for line_number, (name, template_id, media_id) in lines:
        if landmarks and name not in landmarks:
            raise InputError(f"{path}, line {line_number}: {name} is missing from the list of landmarks.")
        image = AlignedFace(f"{root}/{name}", landmarks[name]) if landmarks else root / name
        sets.setdefault(int(template_id), []).append(image)
        tracks.setdefault(int(template_id), []).append(media_id)
    ids = np.array(sorted(sets))

    pair_files, probe_files = find_lists("template_pair_label.txt"), find_lists("1n_probe_mixed.csv")
    gallery_files = find_lists(*(f"1n_gallery_{name}.csv" for name in ("s1", "s2", "g1", "g2")))
    if pair_files:
        pairs, is_genuine = _read_pairs(pair_files[0], ids)
    elif gallery_files and probe_files:
        pairs, is_genuine = np.zeros((0, 2), int), np.zeros(0, bool)
    else:
        raise InputError(f"{path.parent} needs {prefix}template_pair_label.txt, or the 1:N lists.")
    result = Templates(
        sets=[sets[i] for i in ids], tracks=[tracks[i] for i in ids], pairs=pairs, is_genuine=is_genuine
    )
    if not (gallery_files and probe_files):
        return result
    person_ids, subsets = np.full(len(ids), -1), []
    for file in gallery_files + probe_files:
        table = read_table(file, _SUBJECT_ALIASES, required=_SUBJECT_ALIASES)
        indices = _find_set_indices(table.parse_numbers("template", required=True).astype(int), ids, file)
        person_ids[indices] = table.parse_numbers("subject", required=True).astype(int)
        subsets.append(np.unique(indices))
    return replace(result, person_ids=person_ids, galleries=tuple(subsets[:-1]), probes=subsets[-1])


def _read_landmarks(paths: list[Path]) -> dict[str, tuple[float, ...]]:
    landmarks = {}
    for path in paths:
        for line_number, tokens in read_token_lines(path):
            try:
                points = tuple(map(float, tokens[1:11]))
            except ValueError:
                points = ()
            if len(points) != 10 or not max(points[::2]) > min(points[::2]):
                raise make_line_error(path, line_number, tokens, "image x1 y1 ... x5 y5 score")
            landmarks[tokens[0]] = points
    return landmarks


def _read_pairs(path: Path, sorted_ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    with open_text(path):
        try:
            rows = np.loadtxt(path, np.int32, ndmin=2, encoding="utf-8-sig")
        except ValueError as error:
            raise InputError(f"{path} needs lines of `template_id template_id 0-or-1`: {error}") from error
    if rows.shape[1] != 3 or rows[:, 2].min() < 0 or rows[:, 2].max() > 1:
        raise InputError(f"{path} needs lines of `template_id template_id 0-or-1`.")
    for chunk in np.array_split(rows, len(rows) // 2**18 + 1):
        chunk[:, :2] = _find_set_indices(chunk[:, :2], sorted_ids, path)
    return rows[:, :2], rows[:, 2] == 1


def _find_set_indices(template_ids: np.ndarray, sorted_ids: np.ndarray, path: Path) -> np.ndarray:
    indices = np.searchsorted(sorted_ids, template_ids).clip(max=len(sorted_ids) - 1)
    if len(unknown_ids := template_ids[sorted_ids[indices] != template_ids]):
        raise InputError(f"{path} refers to template {unknown_ids[0]}, which has no faces in *{_IJB_SUFFIX}.")
    return indices


def _read_lfw(path: Path, image_root: Path | None) -> Templates:
    indices: dict[str, int] = {}
    pairs: list[list[int]] = []
    is_genuine, fold_count, fold_size = [], None, 0
    for line_number, tokens in read_token_lines(path):
        if not pairs and len(tokens) <= 2 and all(map(str.isdecimal, tokens)):
            # The header is `[folds] n`, and a fold has n genuine and n impostor pairs.
            fold_count, fold_size = int(tokens[0]) if len(tokens) == 2 else 1, 2 * int(tokens[-1])
            continue
        faces = [tokens[:2], tokens[::2]] if len(tokens) == 3 else [tokens[:2], tokens[2:]]
        if len(tokens) not in (3, 4) or not all(number.isdecimal() for _, number in faces):
            raise make_line_error(path, line_number, tokens, "name number [name] number")
        names = [f"{person}/{person}_{int(number):04d}.jpg" for person, number in faces]
        pairs.append([indices.setdefault(name, len(indices)) for name in names])
        is_genuine.append(faces[0][0] == faces[1][0])
    if fold_count is not None and fold_count * fold_size != len(pairs):
        raise InputError(f"{path} declares {fold_count * fold_size:,} pairs, but contains {len(pairs):,}.")
    root = _resolve_image_root(path, list(indices), image_root, _LFW_DIRECTORIES)
    return Templates(
        sets=[[root / name] for name in indices],
        tracks=[[0] for _ in indices],
        pairs=np.array(pairs),
        is_genuine=np.array(is_genuine),
        names=sorted({name.partition("/")[0] for name in indices}),
        folds=np.arange(len(pairs)) // fold_size if fold_count and fold_count > 1 else None,
    )


def _resolve_image_root(path: Path, names: list[str], root: Path | None, defaults: Sequence[str]) -> Path:
    """Returns `root`, or else the directory of the list at `path`, or one of `defaults`, that has `names`."""
    if not names:
        raise InputError(f"{path} lists no faces.")
    candidates = [Path(os.path.normpath(path.parent / name)) for name in ("", *defaults)]
    if root := root or find_image_root(names, candidates):
        return root
    raise InputError(
        f"{path} lists {names[0]}, which is not in {', '.join(map(str, candidates))}. "
        "Pass the image directory as `images` (--images)."
    )


def _build_templates(faces: Identities) -> Templates:
    """Alternates each person's tracks between two sets. First sets form two galleries, second sets probe."""
    tracks = np.arange(len(faces)) if faces.tracks is None else faces.tracks
    sets = []
    boundaries = np.cumsum(np.bincount(faces.labels))[:-1]
    for indices in np.split(np.argsort(faces.labels, kind="stable"), boundaries):
        parities = np.unique(tracks[indices], return_inverse=True)[1] % 2
        sets += [indices[parities == parity] for parity in np.unique(parities)]
    person_ids = faces.labels[[indices[0] for indices in sets]]
    is_probe = np.r_[False, person_ids[1:] == person_ids[:-1]]
    if not is_probe.any() or len(faces.names) < 2:
        raise InputError(f"Evaluation needs two people, one with two images or tracks. Received: {faces}.")
    # Each set is paired with all later sets, or with as many of the next as `_MAX_PAIRS` allows.
    offsets = range(1, min(len(sets), _MAX_PAIRS // len(sets) + 2))
    set_indices = np.arange(len(sets), dtype=np.int32)
    pairs = np.concatenate([np.c_[set_indices[:-offset], set_indices[offset:]] for offset in offsets])
    return Templates(
        sets=[faces.take_members(indices) for indices in sets],
        tracks=[tracks[indices].tolist() for indices in sets],
        pairs=pairs,
        is_genuine=person_ids[pairs[:, 0]] == person_ids[pairs[:, 1]],
        person_ids=person_ids,
        names=faces.names,
        galleries=tuple(np.flatnonzero(~is_probe & (person_ids % 2 == parity)) for parity in (0, 1)),
        probes=np.flatnonzero(is_probe),
    )
