"""Parses and formats the values of fields. A parser takes text, and raises ValueError if it is invalid."""

import math
import re
from collections.abc import Callable
from fractions import Fraction

Scalar = bool | int | float | str | None

_KEYWORDS: dict[str, Scalar] = {"true": True, "false": False, "none": None}
_NUMBER = re.compile(r"[-+]?((0|[1-9]\d*)(\.\d*)?|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)


def round_significant(value: float) -> float:
    """Round to 10 significant digits, so that 0.3 equals 0.1 * 3. Adding 0.0 converts -0.0 to 0.0."""
    return float(f"{value:.10g}") + 0.0


def format_value(value: object) -> str:
    """Format a field's value as a user would type it."""
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:.10g}" if isinstance(value, float) else str(value)


def make_number_parser(low: float, high: float, *, is_integer: bool = False) -> Callable[[str], float]:
    def parse_number(text: str) -> float:
        try:
            value = round_significant(float(text))
        except ValueError:
            value = math.nan
        if not low <= value <= high or (is_integer and not value.is_integer()):
            raise ValueError(
                f"it must be {'an integer' if is_integer else 'a number'} from {low:,} to {high:,}."
            )
        return int(value) if is_integer else value

    return parse_number


def make_choice_parser(*choices: str) -> Callable[[str], str]:
    def parse_choice(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(f"it must be one of {', '.join(choices)}.")
        return text.lower()

    return parse_choice


def make_component_parser(*built_in_names: str) -> Callable[[str], str]:
    def parse_component_name(text: str) -> str:
        if ":" in text:
            return parse_name(text)
        if text.lower() not in built_in_names:
            raise ValueError(f"it must be one of {', '.join(built_in_names)}, or your own as module:name.")
        return text.lower()

    return parse_component_name


def parse_boolean(text: str) -> bool:
    return make_choice_parser("true", "false", "yes", "no", "1", "0")(text) in ("true", "yes", "1")


def parse_name(text: str, max_length: int = 200) -> str:
    if not 0 < len(text) <= max_length or not text.isprintable():
        raise ValueError(f"it must be a name of 1 to {max_length:,} printable characters.")
    return text


def parse_init(text: str) -> str:
    return text.lower() if text.lower() in ("none", "parent", "pretrained") else parse_name(text, 4000)


def parse_milestones(text: str) -> str:
    """Colons separate the milestones, because commas separate the values of an axis."""
    try:
        parts = [part for part in text.split(":") if "e" not in part.lower()]
        fractions = [Fraction(part).limit_denominator(10**6) for part in parts]
    except (ValueError, ZeroDivisionError):
        fractions = []
    if len(fractions) != text.count(":") + 1 or len(fractions) > 20 or not all(0 < f < 1 for f in fractions):
        raise ValueError("it must be fractions of the steps between 0 and 1, such as 1/3:2/3 or 0.5:0.75.")
    return ":".join(map(str, sorted(fractions)))


def parse_argument(value: object) -> Scalar:
    """Parse a component's argument. Equal values get one type, so that 1, 1.0 and "1" give one key."""
    if (
        not isinstance(value, Scalar)
        and getattr(value, "shape", None) != ()
        and not hasattr(value, "__fspath__")
    ):
        raise ValueError(f"it must be a number, a boolean, text or None, not a {type(value).__name__}.")
    text = str(value).strip()
    if text.lower() in _KEYWORDS:
        return _KEYWORDS[text.lower()]
    if not _NUMBER.fullmatch(parse_name(text)):
        return text
    if text.lstrip("+-").isdigit():
        return int(text)
    number = round_significant(float(text))
    return int(number) if number.is_integer() and abs(number) < 1e10 else number
