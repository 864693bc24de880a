"""The CSV record of a stylized directory: each image's content and style. Does not import torch."""

from collections.abc import Iterable
from dataclasses import astuple, dataclass
from pathlib import Path

from texbias.data.sources.source import SPLITS
from texbias.errors import InputError
from texbias.io.files import stage_atomic_write
from texbias.io.spreadsheet import format_csv_rows
from texbias.io.tables import read_csv_rows

RECORD_FILENAME = "images.csv"
RECORD_COLUMNS = ("file", "split", "class", "style", "content", "style_image")


@dataclass(frozen=True, slots=True)
class RecordRow:
    file: str  # relative to the stylized directory
    split: str
    class_name: str
    style: str  # natural, stylized or another style class. In stimuli, the texture's class
    content: str  # split/class/stem: equal exactly for the copies of one image
    style_image: str  # relative to the styles directory, and empty for a natural image


def write_record(root: Path, rows: Iterable[RecordRow]) -> None:
    with stage_atomic_write(root / RECORD_FILENAME) as temporary_path:
        text = format_csv_rows([RECORD_COLUMNS, *map(astuple, rows)])
        temporary_path.write_text(text, "utf-8", errors="surrogateescape", newline="")


def read_record(root: str | Path) -> list[RecordRow]:
    """Return one row per image of a directory that `texbias stylize` has completed."""
    path = Path(root).expanduser() / RECORD_FILENAME
    if not path.is_file():
        raise InputError(
            f"{root} has no {RECORD_FILENAME}: `texbias stylize` did not create it, or has not finished."
        )
    rows = []
    for line_number, cells in read_csv_rows(path, RECORD_COLUMNS, verbatim=True):
        row = RecordRow(*(_unescape_cell(cells[name]) for name in RECORD_COLUMNS))
        required_columns = RECORD_COLUMNS[:-1] if row.style == "natural" else RECORD_COLUMNS
        if empty_columns := [name for name in required_columns if not cells[name]]:
            raise InputError(f"{path}, line {line_number}: {empty_columns[0]} is empty.")
        if row.split not in SPLITS:
            raise InputError(f"{path}, line {line_number}: split must be train or val, not {row.split!r}.")
        rows.append(row)
    return rows


def _unescape_cell(cell: str) -> str:
    """Remove the apostrophe with which `format_csv_rows` escapes a cell that looks like a formula."""
    return cell[1:] if cell.startswith(("'=", "'+", "'-", "'@", "'\t", "'\r")) else cell
