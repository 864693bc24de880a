"""Writes tables as CSV and Parquet at full precision, and formats them for terminals, HTML and LaTeX."""

import math
import re
from pathlib import Path

import pandas as pd

from texbias.analysis.formatting.labels import format_estimate, format_number, is_fraction
from texbias.config.fields import is_field
from texbias.config.values import format_value
from texbias.errors import InputError
from texbias.io.files import stage_atomic_write
from texbias.io.spreadsheet import format_csv_rows

TABLE_FORMATS = ("csv", "parquet", "tex")

_LATEX_ESCAPES = {character: "\\" + character for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
}


def format_csv(table: pd.DataFrame) -> str:
    return format_csv_rows([table.columns, *zip(*(table[column].tolist() for column in table), strict=True)])


def save_table(table: pd.DataFrame, path: str | Path) -> Path:
    """Write a .csv, .parquet or .tex file."""
    path = Path(path).expanduser()
    file_format = check_suffix(path, TABLE_FORMATS)
    with stage_atomic_write(path) as temporary_path:
        if file_format == "parquet":
            # A Parquet column has one type, but images_per_class is a number or `all`.
            mixed_columns = [
                name for name in table if pd.api.types.infer_dtype(table[name]).startswith("mixed")
            ]
            text_columns = {name: table[name].map(format_value, na_action="ignore") for name in mixed_columns}
            table.assign(**text_columns).to_parquet(temporary_path, index=False)
        else:
            temporary_path.write_text(
                format_csv(table) if file_format == "csv" else format_latex(table), encoding="utf-8"
            )
    return path


def check_suffix(path: Path, formats: tuple[str, ...]) -> str:
    if (file_format := path.suffix.lower()[1:]) not in formats:
        raise InputError(f"{path} must end in one of: {', '.join('.' + name for name in formats)}.")
    return file_format


def format_columns(table: pd.DataFrame) -> dict[str, list[str]]:
    """Return each column as rounded text: fractions as percentages, X with [X_low, X_high] or ± X_sd."""
    columns = {}
    for name in table:
        values, percent = table[name].tolist(), is_fraction(name)
        title = f"{name} (%)" if percent else name
        if is_field(name):  # first, because an argument's name can end in _low or _sd
            columns[name] = [_format_field(value) for value in values]
        elif f"{name}_low" in table:
            estimates = zip(
                values, table[f"{name}_low"].tolist(), table[f"{name}_high"].tolist(), strict=True
            )
            columns[title] = [format_estimate(*cell, percent) for cell in estimates]
        elif f"{name}_sd" in table:
            means = zip(values, table[f"{name}_sd"].tolist(), strict=True)
            is_large = name.endswith("_hits") or table[name].abs().max() >= 10
            columns[title] = [_format_mean_and_sd(*cell, percent, is_large) for cell in means]
        elif not (name.endswith(("_low", "_high", "_sd")) and name.rpartition("_")[0] in table):
            columns[title] = [_format_cell(value, percent) for value in values]
    return columns


def _format_mean_and_sd(mean: float, sd: float, percent: bool, is_large: bool) -> str:
    if math.isnan(sd):
        return _format_cell(mean, percent)
    if percent or not is_large:
        return f"{format_number(mean, percent)} ± {format_number(sd, percent)}"
    return f"{mean:.1f} ± {sd:.1f}"


def _format_field(value: object) -> str:
    return "-" if pd.isna(value) else format_value(value)


def _format_cell(value: object, percent: bool) -> str:
    if not isinstance(value, float):
        return "-" if value is None else format_value(value)
    if percent or math.isnan(value):
        return format_number(value, percent)
    return f"{value:.0f}" if value.is_integer() or abs(value) >= 1000 else f"{value:.4g}"


def format_latex(table: pd.DataFrame) -> str:
    """Return a `tabular` environment, which needs the booktabs package."""
    columns = format_columns(table)
    rows = [list(columns), *zip(*columns.values(), strict=True)]
    header, *body = (" & ".join(map(_escape_latex, row)) + r" \\" for row in rows)
    start = rf"\begin{{tabular}}{{{'r' * len(columns)}}}"
    return "\n".join([start, r"\toprule", header, r"\midrule", *body, r"\bottomrule", r"\end{tabular}", ""])


def _escape_latex(text: str) -> str:
    escaped = "".join(_LATEX_ESCAPES.get(character, character) for character in " ".join(text.split()))
    escaped = re.sub(r"-(?=-)", "-{}", escaped)  # two hyphens would become a dash
    escaped = re.sub(r"(?<![^ \[])-(?=\d)", "$-$", escaped)
    # At the start of a row, these would be read as part of the line break before it.
    return "{}" + escaped if escaped.startswith(("[", "*")) else escaped
