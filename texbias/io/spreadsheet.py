"""Writing CSV that is safe from formula injection in a spreadsheet."""

import csv
import io
import math
from collections.abc import Iterable


def format_csv_rows(rows: Iterable[Iterable[object]]) -> str:
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerows(map(_format_cell, row) for row in rows)
    return buffer.getvalue()


def _format_cell(value: object) -> object:
    if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")):
        return "'" + value  # a spreadsheet would run it as a formula
    if isinstance(value, float) and (math.isnan(value) or value.is_integer()):
        return "" if math.isnan(value) else int(value)
    return value
