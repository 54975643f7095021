"""Support for older index formats.

Format 1 has one generation for all data files, and lacks the metadata `sets`, `verify` and `detector`.
Format 2 names each data file. Format 3 adds the exclusions of removed entries.
"""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any


def migrate_manifest(fields: dict[str, Any], version: int) -> dict[str, Any]:
    """Converts the manifest `fields` of format `version` to the current format."""
    if version != 1:
        return fields
    lengths, generation = fields.pop("lengths"), fields["generation"]
    files = {name: [f"{name}-{generation}.bin", length] for name, length in lengths.items() if length}
    return fields | {"files": files}


def infer_sets(records: Iterable[dict[str, Any]]) -> bool:
    """Returns whether a format 1 face index has one entry per person, whose path is then a directory."""
    return any(Path(record.get("path", "")).is_dir() for record in records if "source" in record)


def is_format_1_record(record: dict[str, Any]) -> bool:
    """Returns whether `record` was written by an update in format 1, which stored no file size."""
    return "source" in record and "size" not in record


def list_format_1_hashed_fields(record: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns each set of fields that a format 1 signature (`stamp`) may have hashed with size and mtime."""
    path = record["path"]
    subdirectory = Path(os.path.relpath(path, record["source"])).parts[0]
    return [
        {key: value for key, value in record.items() if key not in ("source", "stamp", "device")},
        {"path": path},
        {"path": path, "place": subdirectory},
        {"path": path, "person": subdirectory},
    ]
