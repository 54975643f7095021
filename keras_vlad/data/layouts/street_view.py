"""Reads the Street View datasets: the NetVLAD authors' `dbStruct` files, and GSV-Cities."""

import re
from pathlib import Path

import numpy as np

from keras_vlad.core.errors import InputError
from keras_vlad.core.limits import BENCHMARK_MAT_BYTES, check_file_size
from keras_vlad.data.item import Item, Role
from keras_vlad.data.sources import SourceListing
from keras_vlad.data.tabular.reader import find_image_root

_VIEWS_PER_PANORAMA = 12
_TOKYO_247_NAME = re.compile(r"\d{5}/[\d.]+_[\d.]+/.+_\d{3}_\d{3}\.jpg")
_DATABASE_DIRECTORIES = ("", "images", "database", "database_gsv_vga")
_QUERY_DIRECTORIES = ("queries_real", "queries", "query", "247query_subset_v2", "247query_v3")
_GSV_NAME = re.compile(r"(.+?_\d{7})_(\d{4})_(\d\d)_(-?\d+)_(-?[\d.e-]+)_(-?[\d.e-]+)_")


def read_dbstruct(path: Path, image_root: Path | None) -> SourceListing:
    """Reads a Pittsburgh or Tokyo `.mat` file. Images are in `image_root`, or beside or above the file."""
    from scipy.io import loadmat

    check_file_size(path, BENCHMARK_MAT_BYTES)
    try:
        struct = loadmat(path, simplify_cells=True, variable_names=["dbStruct"])["dbStruct"]
        names = [[str(name) for name in np.atleast_1d(struct[key])] for key in ("dbImageFns", "qImageFns")]
        positions = [np.reshape(struct[key], (2, -1)).T.tolist() for key in ("utmDb", "utmQ")]
    except Exception as error:  # SciPy raises many exception types for a corrupt file.
        raise InputError(f"{path} is corrupt, or not a Pittsburgh or Tokyo `dbStruct`: {error!r}.") from error
    is_time_machine = "dbTimeStamp" in struct
    is_tokyo_247 = not is_time_machine and bool("247" in path.stem or _TOKYO_247_NAME.fullmatch(names[0][0]))

    roots = [image_root] if image_root else [path.parent, path.resolve().parent.parent]
    candidates = [root / name for root in roots for name in _DATABASE_DIRECTORIES]
    if is_tokyo_247 and not find_image_root(names[0], candidates):  # It lists JPEGs, but ships PNGs.
        names[0] = [name.removesuffix(".jpg") + ".png" for name in names[0]]
    database_root = find_image_root(names[0], candidates) or candidates[0]
    # Pittsburgh's queries share names with different database images, so `database_root` is not searched.
    candidates = [database_root] if is_time_machine or is_tokyo_247 else []
    candidates += [root / name for root in roots for name in _QUERY_DIRECTORIES]
    query_root = find_image_root(names[1], candidates) or candidates[0]

    items = []
    splits: list[tuple[Role, Path, str]] = [("database", database_root, "db"), ("query", query_root, "q")]
    for (role, root, prefix), split_names, points in zip(splits, names, positions, strict=True):
        timestamps = np.broadcast_to(struct.get(f"{prefix}TimeStamp", 0), len(split_names)).tolist()
        for name, (x, y), timestamp in zip(split_names, points, timestamps, strict=True):
            taken = f"{timestamp:.0f}" if timestamp else None
            items.append(Item(str(root / name), easting=x, northing=y, taken=taken, role=role))
    panoramas = np.arange(len(items)) // _VIEWS_PER_PANORAMA if is_tokyo_247 else None
    radius = float(struct.get("posDistThr", 25))
    return SourceListing(items, {"radius": radius, "panoramas": panoramas, "across_dates": is_time_machine})


def has_gsv_name(path: Path) -> bool:
    """Returns whether the file name follows the GSV-Cities convention."""
    return bool(_GSV_NAME.match(path.name))


def parse_gsv_name(path: Path) -> Item:
    """Parses `city_place_year_month_heading_lat_lon_panorama.jpg`, which duplicates GSV-Cities' tables."""
    if not (match := _GSV_NAME.match(path.name)):
        return Item(str(path))
    return Item(str(path), place=match[1], heading=float(match[4]), taken=f"{match[2]}-{match[3]}")
