"""Formats column names, values and recipes for display."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from texbias.config.fields import is_field
from texbias.config.values import format_value
from texbias.measures.registry import is_fraction_metric

DEMO_WARNING = "Demo on generated images: not a result about ImageNet"

_HEADINGS = {
    "lr": "Learning rate",
    "lr_wd": "Learning rate × weight decay",
    "val_accuracy": "Validation accuracy",
    "arch": "Architecture",
    "corrected_bias": "Accuracy-corrected bias",
    "error_consistency": "Error consistency with people (κ)",
}


def get_display_scale(column: str) -> int:
    """Return the factor that converts a column to the unit of its heading."""
    return 100 if is_fraction(column) else 1


def is_fraction(column: str) -> bool:
    """Return whether the column holds fractions of 1, which are displayed as percentages."""
    if is_field(column):  # such as the argument `arch.bias`
        return False
    suffixes = ("accuracy", "bias", "suppressed", "_f1", "auroc")
    return is_fraction_metric(column.removeprefix("paper_")) or column.removesuffix("_sd").endswith(suffixes)


def format_heading(column: str) -> str:
    if "." in column and is_field(column):  # an argument or a parent's field
        return column
    words = column.replace("_", " ").capitalize().replace("Adaba ", "AdaBA ")
    return _HEADINGS.get(column, words) + (" (%)" if is_fraction(column) else "")


def format_recipe_label(recipe: Mapping[str, Any], fields: Sequence[str]) -> str:
    """Return a label for a legend, with floats rounded to three significant digits."""
    values = (f"{v:.3g}" if isinstance(v := recipe[field], float) else format_value(v) for field in fields)
    return ", ".join(map("{}={}".format, fields, values, strict=False)) or "the recipe"


def format_number(value: float, percent: bool) -> str:
    return "-" if math.isnan(value) else f"{100 * value:.1f}" if percent else f"{value:.3f}"


def format_estimate(value: float, low: float, high: float, percent: bool) -> str:
    bounds = "" if math.isnan(low) else f" [{format_number(low, percent)}, {format_number(high, percent)}]"
    return format_number(value, percent) + bounds


def format_value_labels(values: list[Any]) -> list[str]:
    """Return labels in one notation, with enough digits to distinguish the values."""
    if not all(isinstance(value, float) for value in values):
        return [format_value(value) for value in values]
    use_scientific = any(0 < value < 1e-3 for value in values)
    for digits in range(3, 11):
        labels = [
            np.format_float_scientific(v, digits - 1, trim="-", exp_digits=1)
            if use_scientific and v
            else f"{v:.{digits}g}"
            for v in values
        ]
        if len(set(labels)) == len(labels):
            break
    return labels
