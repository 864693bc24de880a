"""Content digests and fingerprints."""

import hashlib
import os
import sqlite3
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import numpy as np

from texbias.io.threads import map_threaded


def compute_digest(content: bytes) -> int:
    """The first 64 bits of a SHA-256, which fit an integer column of a pack."""
    return truncate_digest(hashlib.sha256(content).digest())


def compute_file_digest(path: str | Path) -> int:
    with Path(path).open("rb") as file:
        return truncate_digest(hashlib.file_digest(file, "sha256").digest())


def truncate_digest(full_digest: bytes) -> int:
    return int.from_bytes(full_digest[:8], "little", signed=True)


def format_digest(digest: int) -> str:
    return f"{digest % 2**64:016x}"


def compute_file_digests(paths: Sequence[str], cache: Path | None) -> np.ndarray:
    """With a `cache` directory, a file is hashed again only when its size, mtime or ctime changes."""
    if not cache:
        return _look_up_digests(paths, ":memory:")
    cache.mkdir(parents=True, exist_ok=True)
    try:
        return _look_up_digests(paths, cache / "digests.db")
    except sqlite3.OperationalError:  # the database is optional, and may be full, locked or read-only
        return _look_up_digests(paths, ":memory:")
    except sqlite3.DatabaseError:  # corrupt, so rebuild it
        for name in ("digests.db", "digests.db-journal"):
            (cache / name).unlink(missing_ok=True)
        return _look_up_digests(paths, cache / "digests.db")


def _look_up_digests(paths: Sequence[str], database: Path | str) -> np.ndarray:
    encoded_paths = [os.fsencode(path) for path in paths]
    stamps = [f"{s.st_size} {s.st_mtime_ns} {s.st_ctime_ns}" for s in map(os.stat, paths)]
    with closing(sqlite3.connect(database, timeout=120)) as db, db:
        db.execute("CREATE TABLE IF NOT EXISTS files (path BLOB PRIMARY KEY, stamp TEXT, digest INTEGER)")
        query = "SELECT digest FROM files WHERE path = ? AND stamp = ?"
        rows = [db.execute(query, pair).fetchone() for pair in zip(encoded_paths, stamps, strict=True)]
        stale_indices = [i for i, row in enumerate(rows) if row is None]
        digests = map_threaded(compute_file_digest, [paths[i] for i in stale_indices])
        for i, digest in zip(stale_indices, digests, strict=True):
            rows[i] = (digest,)
        updates = ((encoded_paths[i], stamps[i], *rows[i]) for i in stale_indices)
        db.executemany("REPLACE INTO files VALUES (?, ?, ?)", updates)
    return np.array([row[0] for row in rows], dtype=np.int64)


def compute_fingerprint(*parts: np.ndarray | Sequence[str]) -> str:
    """Hash a sequence of integer arrays and string lists to 16 hexadecimal digits."""
    hasher = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            content = part.astype("<i8").tobytes()
        else:
            content = os.fsencode("/".join(part))
        hasher.update(hashlib.sha256(content).digest())
    return hasher.hexdigest()[:16]
