"""Reads delimited text files: spreadsheet exports, typed tables and the benchmarks' headerless lists."""

import csv
import math
import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self, TextIO

import numpy as np

from keras_vlad.core.errors import InputError
from keras_vlad.core.limits import TABLE_BYTES, TABLE_CELLS, TABLE_LINES, check_file_size, check_limit
from keras_vlad.data.tabular.header import PATH_ALIASES, ColumnAliases, find_header, normalize_column_name

_DECIMAL_COMMA = re.compile(r"(?![-+]?[1-9]\d{0,2},\d{3}$)[^,]*,[^,.]+")
_NULL_VALUES = ("", "na", "n/a", "#n/a", "nan", "null", "none", "-", "<null>")


@dataclass(frozen=True)
class Table:
    """The cells of a table, addressed by field, which is the canonical name of a column.

    Args:
        column_names: The header cells, as written.
        column_indices: The column index of each recognized field.
        rows: The cells of each data row.
        line_numbers: The 1-based line of each row in the file.
    """

    path: Path
    column_names: list[str]
    column_indices: dict[str, int]
    rows: list[list[str]]
    line_numbers: list[int]

    def has_fields(self, *fields: str) -> bool:
        """Returns whether every one of `fields` has a column."""
        return all(field in self.column_indices for field in fields)

    def get_column_name(self, field: str) -> str:
        """Returns the header cell of `field`, or `""` if it has no column."""
        return self.column_names[self.column_indices[field]] if self.has_fields(field) else ""

    def assign_field(self, field: str, column_index: int) -> Self:
        """Returns a copy in which `field` refers to the column at `column_index`."""
        return replace(self, column_indices=self.column_indices | {field: column_index})

    def get_cells(self, field: str) -> list[str]:
        """Returns the cells of `field`. Null markers such as `NULL`, and a missing column, give `""`."""
        cells = [row[self.column_indices[field]] if field in self.column_indices else "" for row in self.rows]
        return ["" if cell.lower() in _NULL_VALUES else cell for cell in cells]

    def get_extra_cells(self) -> list[dict[str, str] | None]:
        """Returns each row's non-empty cells in unrecognized columns, keyed by column name."""
        recognized = set(self.column_indices.values())
        extra = [(i, name) for i, name in enumerate(self.column_names) if name and i not in recognized]
        return [{name: row[i] for i, name in extra if row[i]} or None for row in self.rows]

    def make_error(self, row: int, message: str) -> InputError:
        """Returns an error that prefixes `message` with the file and the line number of `row`."""
        return InputError(f"{self.path}, line {self.line_numbers[row]}: {message}")

    def get_required_cells(self, field: str) -> list[str]:
        """Returns the cells of `field`, or raises `InputError` if one is empty."""
        cells = [row[self.column_indices[field]] for row in self.rows]
        if "" in cells:
            raise self.make_error(cells.index(""), f"the {field} is empty. Fill it in, or remove the row.")
        return cells

    def get_labels(self, field: str) -> list[str]:
        """Returns the required cells of `field`, NFC-normalized and with whitespace collapsed."""
        cells = self.get_required_cells(field)
        return [" ".join(unicodedata.normalize("NFC", cell).split()) for cell in cells]

    def parse_numbers(self, field: str, *, required: bool = False) -> np.ndarray:
        """Parses `field` as float64. Unless `required`, a missing cell or column gives NaN."""
        numbers = np.full(len(self.rows), np.nan)
        cells = self.get_required_cells(field) if required else self.get_cells(field)
        # 1,234 is rejected unless another cell of the column, such as 1,5 or 1.5, shows the decimal mark.
        if any(_DECIMAL_COMMA.fullmatch(cell) for cell in cells):
            decimal, thousands = ",", "."
        else:
            decimal, thousands = ".", "," if any("." in cell for cell in cells) else " "
        grouped = re.compile(rf"[-+]?[1-9]\d{{0,2}}([\s'{thousands}]\d{{3}})+([{decimal}]\d+)?")
        for row, cell in enumerate(cells):
            if not cell:
                continue
            text = cell.replace("\N{MINUS SIGN}", "-").removesuffix("°")
            if grouped.fullmatch(text):
                text = re.sub(rf"[\s'{thousands}]", "", text)
            with suppress(ValueError):
                numbers[row] = float(text.replace(decimal, "."))
            if not math.isfinite(numbers[row]):
                raise self.make_error(row, f"the {field} is {cell!r}. Expected a number, such as -1234.56.")
        return numbers

    def resolve_image_paths(self, image_root: Path | None) -> list[str]:
        """Resolves the `path` field against `image_root`, or else the table's directory or a subdirectory.

        Of several path columns, as exiftool and QGIS write, the first whose files exist is used.
        """
        if not self.rows:
            return []
        parent = self.path.parent
        roots = [image_root] if image_root else [parent, parent / self.path.stem, parent / "images"]
        normalized_names = map(normalize_column_name, self.column_names)
        fallbacks = [index for index, name in enumerate(normalized_names) if name in PATH_ALIASES]
        for index in (self.column_indices["path"], *fallbacks):
            cells = self.assign_field("path", index).get_required_cells("path")
            names = [cell.replace("\\", "/") for cell in cells]
            # `exiftool -csv images > images/gps.csv` writes paths relative to the directory above the table.
            starts_above = not image_root and names[0].startswith(f"{parent.resolve().name}/")
            if root := find_image_root(names, [*roots, parent / ".."] if starts_above else roots):
                for row, name in enumerate(names):
                    if "." not in name and not (root / name).exists():
                        raise self.make_error(row, f"{name!r} is not an image. Remove rows such as totals.")
                return [str(root / name) for name in names]
        raise self.make_error(
            0,
            f"{roots[0] / self.get_required_cells('path')[0]} does not exist. Paths are relative to the "
            "table, or to `images` (--images). If the table is unrelated to the images, move it elsewhere.",
        )


def find_image_root(names: Sequence[str], candidates: Sequence[Path]) -> Path | None:
    """Returns the first directory of `candidates` that contains any file from a sample of `names`."""
    sample = names[:: len(names) // 20 + 1]
    return next((root for root in candidates if any((root / name).is_file() for name in sample)), None)


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Opens a UTF-8 file, and converts read errors inside the block to `InputError`."""
    check_file_size(path, TABLE_BYTES)
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield file
    except (UnicodeDecodeError, csv.Error) as error:
        raise InputError(f"{path} is not plain UTF-8 text ({error}). Save it as 'CSV UTF-8'.") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def check_table_size(file: TextIO, delimiters: str, column_count: int = 1) -> None:
    """Checks the line and cell counts in constant memory, and rewinds `file`.

    Short rows are padded to `column_count` cells when they are parsed, so they count as full rows.
    """
    if not file.seekable():
        return
    file.seek(0)
    line_count = delimiter_count = 0
    last_character = "\n"
    while chunk := file.read(2**20):
        line_count += chunk.count("\n")
        delimiter_count += sum(map(chunk.count, delimiters))
        last_character = chunk[-1]
    line_count += last_character != "\n"
    check_limit(file.name, line_count, TABLE_LINES)
    check_limit(file.name, max(line_count * column_count, line_count + delimiter_count), TABLE_CELLS)
    file.seek(0)


def detect_fields(path: Path, aliases: ColumnAliases) -> set[str]:
    """Returns the fields of `aliases` in a file's header. The file need not be a table, or valid UTF-8."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return set(find_header(file, aliases).column_indices)


def read_table(
    path: Path, aliases: ColumnAliases, *, required: Collection[str], allow_empty: bool = True
) -> Table:
    """Reads a table, skipping title lines above the header, comments and empty rows.

    Args:
        path: A file delimited by commas, semicolons, tabs or bars. A `.txt` file may use spaces.
        aliases: The fields to recognize.
        required: The fields that must be present.
        allow_empty: Whether the table may have no data rows.
    """
    with open_text(path) as file:
        header_index, delimiter, column_names, column_indices = find_header(file, aliases)
        if not column_indices.keys() >= set(required):
            expected, actual = " and ".join(f"`{field}`" for field in required), ", ".join(column_indices)
            raise InputError(f"{path} needs a header line with {expected}. Found: {actual or 'none'}.")
        column_count = len(column_names)
        check_table_size(file, delimiter, column_count)
        for _ in range(header_index + 1):
            file.readline()
        reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True)
        table = Table(path, column_names, column_indices, [], [])
        for raw_cells in reader:
            cells = [cell.strip() for cell in raw_cells] + [""] * (column_count - len(raw_cells))
            is_comment = cells[0].startswith("#") and (delimiter == " " or not any(cells[1:]))
            if is_comment or not any(cells) or cells == column_names:
                continue
            table.rows.append(cells)
            table.line_numbers.append(header_index + 1 + reader.line_num)
            if any(cells[column_count:]):
                raise table.make_error(-1, f"more cells than the header's {column_count}. Check the quotes.")
            if any("\n" in cells[index] for index in column_indices.values()):
                raise table.make_error(-1, "a cell contains a line break. Remove it, or check the quotes.")
    if not table.rows and not allow_empty:
        raise InputError(f"{path} has a header but no rows.")
    return table


def read_token_lines(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Yields the line number and the tokens of each line, skipping empty lines and `#` comments."""
    with open_text(path) as file:
        check_table_size(file, " \t")
        for line_number, line in enumerate(file, 1):
            if (tokens := line.split()) and not tokens[0].startswith("#"):
                yield line_number, tokens


def make_line_error(path: Path, line: int, tokens: list[str], expected: str) -> InputError:
    """Returns the error for a line that does not have the `expected` format."""
    return InputError(f"{path}, line {line}: expected `{expected}`. Received: {' '.join(tokens)[:200]!r}.")
