"""The marker file of a generated directory, which records whether its command has finished."""

import json
from dataclasses import dataclass
from pathlib import Path

from texbias.errors import InputError

MARKER_FORMAT_VERSION = 1


@dataclass(frozen=True)
class MarkerFile:
    filename: str
    command: str

    def exists_in(self, root: Path) -> bool:
        """Whether `root` has this marker. Raises InputError if it is damaged, too new or incomplete."""
        path = root / self.filename
        if not path.exists():
            return False
        try:
            content = json.loads(path.read_bytes())
            if content["format"] > MARKER_FORMAT_VERSION:
                raise InputError(f"{path} has format {content['format']}: upgrade texbias.")
            is_complete = content["complete"] is True
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{path} is damaged: expected JSON with the keys format and complete.") from None
        if not is_complete:
            raise InputError(f"{root} is incomplete. Run the same `{self.command}` command again.")
        return True


STYLIZED_MARKER = MarkerFile("stylize.json", "texbias stylize")
CONFLICT_MARKER = MarkerFile("conflict.json", "texbias stylize --conflict")
CORRUPTED_MARKER = MarkerFile("corruptions.json", "texbias generate corruptions")
