"""The text of a curriculum's schedule: `none`, `dvd`, or evenly spaced values such as `4:0`."""

from collections.abc import Callable

from texbias.config.values import format_value, make_number_parser

_MAX_POINT_COUNT = 50


def make_schedule_parser(neutral_value: float, max_value: float) -> Callable[[str], str]:
    """A constant schedule is reduced to one value, or to `none`, so that equal schedules give one key."""
    parse_point = make_number_parser(0, max_value)

    def parse_schedule(text: str) -> str:
        if text.lower() in ("none", "dvd"):
            return text.lower()
        try:
            points = list(map(parse_point, text.split(":")))
        except ValueError:
            points = []
        if not 0 < len(points) <= _MAX_POINT_COUNT:
            raise ValueError(
                f"it must be none, dvd, or up to {_MAX_POINT_COUNT} numbers from 0 to {max_value} that are "
                "separated by colons, such as 1:0.5:0."
            )
        if set(points) == {neutral_value}:
            return "none"
        return ":".join(map(format_value, points if len(set(points)) > 1 else points[:1]))

    return parse_schedule
