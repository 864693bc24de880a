"""The base class of the files that contain many images, with a cached index of their content."""

import io
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

import numpy as np

from texbias.data.sources.decode import decode_image
from texbias.errors import InputError
from texbias.io.digests import compute_digest, format_digest
from texbias.io.files import stage_atomic_write

# Raise this when `scan` returns something else, so that cached indices are rebuilt.
_INDEX_VERSION = 1

ShardIndex = dict[str, np.ndarray]


class Shard(ABC):
    """Its images are numbered by row, in storage order."""

    class_name = ""  # the class of all its images, if that is known without the index

    def __init__(self, path: Path, cache: Path | None, start: int = 0) -> None:
        """`start` is the offset of a shard that is nested in the file."""
        self.path, self.start, self._index_path = path, start, None
        if cache:
            status = path.stat()
            stamp = _INDEX_VERSION, path, start, status.st_size, status.st_mtime_ns, status.st_ctime_ns
            self._index_path = (
                cache / "shards" / f"{format_digest(compute_digest(ascii(stamp).encode()))}.npz"
            )

    @abstractmethod
    def scan(self) -> ShardIndex:
        """Return each row's `names` and `labels` as bytes, empty if unknown, and what `read_file` needs.

        An optional `class_list` has the name of each integer label.
        """

    def read_file(self, row: int) -> bytes:
        """Return the stored bytes of an image. By default, the index has their `offsets` and `sizes`."""
        with self.path.open("rb", buffering=0) as file:
            return os.pread(file.fileno(), self.index["sizes"][row], self.index["offsets"][row])

    def read_image(self, row: int) -> np.ndarray:
        return decode_image(_NamedBuffer(self.read_file(row), self.describe_row(row)))

    def compute_digests(self, rows: np.ndarray) -> list[int]:
        """`rows` are sorted."""
        return [compute_digest(self.read_file(row)) for row in rows.tolist()]

    def describe_row(self, row: int) -> str:
        return f"{os.fsdecode(self.index['names'][row]) or f'row {row}'} in {self.path}"

    @cached_property
    def index(self) -> ShardIndex:
        with suppress(Exception), np.load(self._index_path or "") as cached:  # if damaged, it is rebuilt
            return dict(cached)
        with self.convert_exceptions():
            index = self.scan()
        index["digests"] = np.zeros(len(index["names"]), np.int64)  # 0 until a row is selected
        self._save_index(index)
        return index

    def get_digests(self, rows: np.ndarray) -> np.ndarray:
        digests = self.index["digests"]
        if len(missing_rows := np.unique(rows[digests[rows] == 0])):
            with self.convert_exceptions():
                digests[missing_rows] = self.compute_digests(missing_rows)
            self._save_index(self.index)
        return digests[rows]

    def _save_index(self, index: ShardIndex) -> None:
        if self._index_path:
            with suppress(OSError), stage_atomic_write(self._index_path) as temporary_path:
                np.savez(temporary_path, allow_pickle=False, **index)

    @contextmanager
    def convert_exceptions(self) -> Iterator[None]:
        try:
            yield
        except (InputError, MemoryError, PermissionError):
            raise
        except Exception as error:  # each format's library raises its own types
            cause = " ".join(str(error).split()).removesuffix(".")
            raise InputError(
                f"{self.path} is truncated, damaged or in another format: {cause}. Copy or download it again."
            ) from None


def encode_strings(strings: list[str]) -> np.ndarray:
    """Bytes take a quarter of the memory of NumPy's strings, and ImageNet has over a million names."""
    return np.array(list(map(os.fsencode, strings)), dtype=bytes)


def decode_strings(array: np.ndarray) -> list[str]:
    return list(map(os.fsdecode, array.tolist()))


class _NamedBuffer(io.BytesIO):
    """Error messages show `name`."""

    def __init__(self, content: bytes, name: str) -> None:
        super().__init__(content)
        self._name = name

    def __repr__(self) -> str:
        return self._name
