"""Measures the zoo and writes results.md: `python -m zoo.make_tables DATA [ROW...]`.

DATA contains `london`, `gardens_point` and `faces`. Rows in results.json are reused, and an interrupted row
resumes from its checkpoint; delete a row from that file to measure it again. ROW selects the rows to measure.
"""

import argparse
import json
from pathlib import Path

import keras

from keras_vlad.core.atomic_write import atomic_write
from zoo import face_rows, place_rows

JSON_PATH = Path(__file__).with_name("results.json")
MARKDOWN_PATH = Path(__file__).with_name("results.md")
TABLES = {
    "Places": place_rows.PRESETS,
    "Latency and size": place_rows.LATENCY,
    "The paper's comparisons, on MobileNetV3": place_rows.COMPARISONS,
    "Whitening": place_rows.WHITENING,
    "Faces": face_rows.ROWS,
}


def format_markdown(results: dict[str, dict[str, str]]) -> str:
    lines = [
        "# Measured results",
        "",
        "Written by `python -m zoo.make_tables`. [The method](README.md#method).",
    ]
    for title, row_names in TABLES.items():
        measured = {name: results[name] for name in row_names if name in results}
        columns = list(dict.fromkeys(column for row in measured.values() for column in row))
        lines += ["", f"## {title}"]
        if measured:
            lines += ["", f"| Row | {' | '.join(columns)} |", "|---" * (len(columns) + 1) + "|"]
        for name, row in measured.items():
            lines.append(f"| {name} | {' | '.join(row.get(column, '') for column in columns)} |")
        if missing := [name for name in row_names if name not in results]:
            lines += ["", f"Not measured: {'; '.join(missing)}."]
    return "\n".join(lines) + "\n"


def save_row(name: str, row: dict[str, str]) -> None:
    """Adds `row` to both result files. The JSON is read again, since another process may have added rows."""
    results = json.loads(JSON_PATH.read_text()) | {name: row}
    with atomic_write(JSON_PATH) as temporary_path:
        temporary_path.write_text(json.dumps(results, indent=1) + "\n")
    with atomic_write(MARKDOWN_PATH) as temporary_path:
        temporary_path.write_text(format_markdown(results))


def main() -> None:
    measurements = {name: measure for table in TABLES.values() for name, measure in table.items()}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("rows", nargs="*", metavar="ROW", help="; ".join(measurements))
    parser.add_argument("--work", type=Path, default=Path("build/zoo"), help="directory for trained models")
    parser.add_argument("--bfloat16", action="store_true", help="train in mixed precision")
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    if args.bfloat16:
        keras.config.set_dtype_policy("mixed_bfloat16")
    for name in args.rows or measurements:
        row = json.loads(JSON_PATH.read_text()).get(name)
        if not row:
            row = measurements[name](args.data, args.work)
            if args.bfloat16 and "Minutes to fit" in row:
                row["Minutes to fit"] += ", in bfloat16"
        save_row(name, row)
        print(name, row, flush=True)


if __name__ == "__main__":
    main()
