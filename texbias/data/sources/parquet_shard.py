"""Parquet files as Hugging Face's `datasets` writes them: an image column, and a label column."""

import json
import os
import tempfile
import threading
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from texbias.data.sources.shard import Shard, ShardIndex, encode_strings
from texbias.errors import InputError
from texbias.io.digests import compute_digest

_LABEL_COLUMNS = ("label", "labels", "fine_label", "cls", "class")

_MAX_CACHED_BYTES = 128e6


class RowGroupCache:
    """Makes any access order take linear time, although Parquet can only read whole row groups.

    Recent groups stay in memory, which suffices for reads in storage order. A group that is needed again
    after its eviction moves to a temporary file, so no group is read more than twice.
    """

    def __init__(self, directory: Path | None) -> None:
        self._directory, self._lock = directory, threading.Lock()
        self._groups: dict[Hashable, dict[int, bytes]] = {}
        self._byte_count, self._loaded_keys = 0, set[Hashable]()
        self._extents: dict[tuple[Hashable, int], tuple[IO[bytes], int, int]] = {}
        self._file_by_pid: dict[int, IO[bytes]] = {}  # FFCV's writer forks

    def read_file(self, key: Hashable, row: int, load_group: Callable[[], dict[int, bytes]]) -> bytes:
        with self._lock:
            if (key, row) in self._extents:
                file, offset, size = self._extents[key, row]
                return os.pread(file.fileno(), size, offset)
            if row in self._groups.get(key, ()):
                return self._groups[key][row]
            contents = load_group()
            if key in self._loaded_keys:
                self._spill_group(key, contents)
            else:
                self._store_group(key, contents)
            return contents[row]

    def _store_group(self, key: Hashable, contents: dict[int, bytes]) -> None:
        while self._byte_count > _MAX_CACHED_BYTES:
            self._byte_count -= sum(map(len, self._groups.pop(next(iter(self._groups))).values()))
        self._loaded_keys.add(key)
        self._groups[key] = contents
        self._byte_count += sum(map(len, contents.values()))

    def _spill_group(self, key: Hashable, contents: dict[int, bytes]) -> None:
        if os.getpid() not in self._file_by_pid:
            self._file_by_pid[os.getpid()] = tempfile.TemporaryFile(dir=self._directory)  # noqa: SIM115
        file = self._file_by_pid[os.getpid()]
        for row, content in contents.items():
            self._extents[key, row] = file, file.tell(), file.write(content)
        file.flush()

    def __del__(self) -> None:
        for file in self._file_by_pid.values():
            file.close()


class ParquetShard(Shard):
    def __init__(self, path: Path, cache: Path | None, row_groups: RowGroupCache) -> None:
        super().__init__(path, cache)
        self._row_groups, self._selected_rows = row_groups, set[int]()

    def scan(self) -> ShardIndex:
        with pq.ParquetFile(self.path) as file:
            schema = file.schema_arrow
            image_columns = [field.name for field in schema if _contains_files(field.type)]
            label_column = next((name for name in _LABEL_COLUMNS if name in schema.names), None)
            if len(image_columns) != 1 or not label_column:
                raise InputError(
                    f"{self.path} has the columns {', '.join(schema.names)}. Expected one column of embedded "
                    f"images, and one named {' or '.join(_LABEL_COLUMNS)}."
                )
            (column,), paths = image_columns, [None] * file.metadata.num_rows
            if is_struct := pa.types.is_struct(schema.field(column).type):
                paths = file.read([f"{column}.path"]).flatten()[0].to_pylist() or paths
            labels = file.read([label_column])[0].to_pylist()
            row_counts = [file.metadata.row_group(i).num_rows for i in range(file.num_row_groups)]
        if invalid := [label for label in labels if not isinstance(label, int | str)]:
            raise InputError(
                f"{self.path} has the {label_column} {invalid[0]!r}. Expected an integer or text."
            )
        features = (
            json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features")
        )
        return {
            "names": encode_strings([path or "" for path in paths]),
            "labels": encode_strings(list(map(str, labels))),
            "class_list": encode_strings((features or {}).get(label_column, {}).get("names") or []),
            "column": np.array(f"{column}.bytes" if is_struct else column),
            "group_starts": np.cumsum([0, *row_counts]),
        }

    def get_digests(self, rows: np.ndarray) -> np.ndarray:
        self._selected_rows.update(rows.tolist())  # images are hashed before they are read
        return super().get_digests(rows)

    def compute_digests(self, rows: np.ndarray) -> list[int]:
        groups, selected_rows = np.unique(self._find_groups(rows)).tolist(), set(rows.tolist())
        return [compute_digest(content) for _, content in self._iterate_files(groups, selected_rows)]

    def read_file(self, row: int) -> bytes:
        group = int(self._find_groups(row))
        return self._row_groups.read_file((self.path, group), row, partial(self._load_group, group, row))

    def _find_groups(self, rows: np.ndarray | int) -> np.ndarray:
        return np.asarray(np.searchsorted(self.index["group_starts"], rows, side="right") - 1)

    def _load_group(self, group: int, row: int) -> dict[int, bytes]:
        """Return the selected images of a row group, or all of them if `row` is not selected."""
        if row not in self._selected_rows:
            self._selected_rows.update(range(*self.index["group_starts"][group : group + 2]))
        with self.convert_exceptions():
            return dict(self._iterate_files([group], self._selected_rows))

    def _iterate_files(self, groups: list[int], rows: set[int]) -> Iterator[tuple[int, bytes]]:
        with pq.ParquetFile(
            self.path, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
        ) as file:
            for group in groups:
                batches = file.iter_batches(128, [group], [str(self.index["column"])], use_threads=False)
                values = (value for batch in batches for value in pa.table(batch).flatten()[0])
                for row, value in enumerate(values, int(self.index["group_starts"][group])):
                    if row in rows and not value.is_valid:
                        raise InputError(f"The image {self.describe_row(row)} is not embedded in the file.")
                    if row in rows:
                        yield row, value.as_py()


def _contains_files(column_type: pa.DataType) -> bool:
    if pa.types.is_struct(column_type):
        return {field.name for field in column_type} == {"bytes", "path"}
    return bool(pa.types.is_binary(column_type) or pa.types.is_large_binary(column_type))
