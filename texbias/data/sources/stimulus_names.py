"""Stimulus names: cat3-clock1 has the shape exemplar cat3 and the texture exemplar clock1.

This is the format of Geirhos et al. (2019). If a class name's digits make it ambiguous, the exemplar numbers
are in parentheses: mp3(3)-10(1).
"""

import re
from collections.abc import Collection
from typing import NamedTuple

from texbias.errors import InputError

# For each format, the template of an exemplar and the pattern of a stimulus name. No name matches both.
_PATTERN_BY_TEMPLATE = {
    "{}{}": re.compile(r"((.+?)\d+)-((.+?)\d+)"),
    "{}({})": re.compile(r"((.+?)\(\d+\))-((.+?)\(\d+\))"),
}


class StimulusName(NamedTuple):
    shape_exemplar: str
    shape: str
    texture_exemplar: str
    texture: str


def parse_stimulus_name(name: str) -> StimulusName | None:
    for pattern in _PATTERN_BY_TEMPLATE.values():
        if match := pattern.fullmatch(name):
            return StimulusName(*match.groups())
    return None


def select_exemplar_template(classes: Collection[str]) -> str:
    """Return a template, of a class and a number, with which all `classes` can be parsed from a name."""
    for template in _PATTERN_BY_TEMPLATE:
        ambiguous = [name for name in classes if not _is_parseable(name, template)]
        if not ambiguous:
            return template
    raise InputError(f"A stimulus name cannot hold the class {ambiguous[0]!r}. Rename the class.")


def _is_parseable(class_name: str, template: str) -> bool:
    exemplar = template.format(class_name, 1)
    return parse_stimulus_name(f"{exemplar}-{exemplar}") == (exemplar, class_name) * 2
