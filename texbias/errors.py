"""The error that the command line prints as one message, without a traceback."""

import difflib
from collections.abc import Iterable


class InputError(Exception):
    """The user's input is invalid. The message names the cause."""


def suggest_names(name: str, valid_names: Iterable[str]) -> str:
    """Return a sentence to append to an error message, with the `valid_names` closest to `name`."""
    valid_names = list(valid_names)
    matches = difflib.get_close_matches(name.lower(), valid_names, n=3)
    if matches:
        return f" Did you mean {' or '.join(matches)}?"
    return f" Choose from: {', '.join(valid_names)}." if 0 < len(valid_names) <= 30 else ""
