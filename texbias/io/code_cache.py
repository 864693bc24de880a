"""Cache files that are valid only for the code and the library versions that wrote them."""

import hashlib
import json
import sys
from collections.abc import Iterable
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from texbias.io.files import stage_atomic_write


class CodeCache:
    """A JSON object, after a checksum of itself, texbias's source and the versions of `libraries`."""

    def __init__(self, path: Path, libraries: Iterable[str]) -> None:
        self._path = path
        self._code_hash = hashlib.sha256(repr([sys.version, *map(metadata.version, libraries)]).encode())
        for file in sorted(Path(__file__).parents[1].rglob("[!.]*.py")):
            self._code_hash.update(hashlib.sha256(file.read_bytes()).digest())

    def _compute_checksum(self, content: bytes) -> bytes:
        return hashlib.sha256(self._code_hash.digest() + content).hexdigest().encode()

    def load(self) -> dict[str, Any]:
        """Return no entries if the file is missing, damaged or outdated."""
        with suppress(OSError):
            checksum, _, content = self._path.read_bytes().partition(b"\n")
            if checksum == self._compute_checksum(content):
                return json.loads(content)
        return {}

    def save(self, entries: dict[str, Any]) -> None:
        content = json.dumps(entries).encode()
        # The cache is optional, and its disk may be full or read-only.
        with suppress(OSError), stage_atomic_write(self._path) as temporary_path:
            temporary_path.write_bytes(self._compute_checksum(content) + b"\n" + content)
