"""Reading a CSV file that a spreadsheet may have saved."""

import csv
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from texbias.errors import InputError


def read_csv_rows(
    path: Path, required: Sequence[str], optional: Sequence[str] = (), verbatim: bool = False
) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield (line number, row) for each data row. The header is the first line with `required[-1]`.

    `verbatim` preserves whitespace and invalid UTF-8 bytes, as file names require.
    """
    canonical_names = {name.replace("_", ""): name for name in (*required, *optional)}

    def get_canonical_name(text: str) -> str:
        return canonical_names.get(re.sub(r"[\W_]", "", text.lower()), text)

    errors = "surrogateescape" if verbatim else "strict"
    try:
        with path.open(encoding="utf-8-sig", errors=errors, newline="") as file:
            lines = file.readlines()
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as CSV in UTF-8.") from None

    def is_header(line: str) -> bool:
        return required[-1] in map(get_canonical_name, re.split(r'[,;\t|"]', line))

    header_index = next((i for i, line in enumerate(lines) if is_header(line)), None)
    if header_index is None:
        raise InputError(f"{path} has no header with the columns {', '.join(required)}. Is it CSV in UTF-8?")
    delimiter = max(",;\t|", key=lines[header_index].count)
    reader = csv.reader(lines[header_index:], delimiter=delimiter, skipinitialspace=not verbatim)
    try:
        rows = [
            (header_index + reader.line_num, row if verbatim else list(map(str.strip, row))) for row in reader
        ]
    except csv.Error as error:
        raise InputError(f"{path}, line {header_index + reader.line_num}: {error}.") from None
    header = list(map(get_canonical_name, rows[0][1]))
    for name in required:
        if header.count(name) != 1:
            raise InputError(f"{path} needs one column called {name}, and has {header.count(name)}.")
    for line_number, cells in rows[1:]:
        if "".join(cells).strip() and cells != rows[0][1]:  # concatenated files repeat the header
            yield line_number, dict(zip(header, cells + [""] * len(header), strict=False))
