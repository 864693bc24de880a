"""Copies staged images to a cluster's worker nodes, once for each node, and verifies their digests."""

import hashlib
import os
import platform
import shutil
from collections.abc import Generator, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import pooch
from filelock import FileLock, Timeout

from texbias.errors import InputError
from texbias.execution.cluster import is_slurm_task
from texbias.io.digests import compute_file_digests, format_digest, truncate_digest
from texbias.io.files import require_disk_space, stage_atomic_write
from texbias.io.paths import StoragePath

_CHUNK_BYTES = 2**25


class NodeError(InputError):
    """A node cannot execute any run, so the sweep stops without retries."""

    def __init__(self, problem: str) -> None:
        import ray

        super().__init__(f"The node {platform.node()} ({ray.util.get_node_ip_address()}) {problem}")


@dataclass(frozen=True)
class RemoteFile:
    source_path: StoragePath  # readable from every node
    size_bytes: int
    digest: int

    def fetch(self) -> Generator[None, None, Path]:
        """Return the path of this node's copy. Yields heartbeats while it copies or waits for the lock."""
        cache_directory = Path(os.environ.get("TEXBIAS_NODE_CACHE") or pooch.os_cache("texbias") / "node")
        path = cache_directory / format_digest(self.digest)
        lock = FileLock(path.with_suffix(".lock"), thread_local=False)
        while not self.is_valid_copy(path, cache_directory):
            try:
                with lock.acquire(timeout=1):
                    if not self.is_valid_copy(path, cache_directory):
                        yield from self._download_file(path)
            except Timeout:
                yield
        return path

    def is_valid_copy(self, path: StoragePath, cache_directory: Path) -> bool:
        if not path.exists() or path.stat().st_size != self.size_bytes:
            return False
        return (
            not isinstance(path, Path) or compute_file_digests([str(path)], cache_directory)[0] == self.digest
        )

    def _download_file(self, path: Path) -> Generator[None]:
        hasher = hashlib.sha256()
        try:
            require_disk_space(path, self.size_bytes, "Copying the images")
            source = self.source_path.open("rb")
        except FileNotFoundError, PermissionError:
            raise NodeError(
                f"cannot read {self.source_path}. Put it in a shared directory, or on s3:// or gs://."
            ) from None
        except InputError as error:
            raise NodeError(f"has too little disk space. {error}") from None
        with source, stage_atomic_write(path) as temporary_path, temporary_path.open("wb") as target:
            while chunk := source.read(_CHUNK_BYTES):
                hasher.update(chunk)
                target.write(chunk)
                yield
            if truncate_digest(hasher.digest()) != self.digest:
                raise NodeError(f"and the driver read different content at {self.source_path}.")


def create_remote_files(
    files: Iterable[Path], origins: Mapping[Path, StoragePath], storage: StoragePath, cache_directory: Path
) -> dict[Path, RemoteFile]:
    """`origins` maps local directories to paths that nodes can read. Other files are copied to `storage`."""
    if is_slurm_task() and not os.environ.get("TEXBIAS_NODE_CACHE"):
        return {}  # the default cache is in the home directory, which is as remote as the files
    remote_files = {}
    for file in files:
        size, digest = file.stat().st_size, int(compute_file_digests([str(file)], cache_directory)[0])
        if file.parent in origins:
            remote_files[file] = RemoteFile(origins[file.parent] / file.name, size, digest)
        else:
            target = storage / "images" / format_digest(digest)
            remote_files[file] = RemoteFile(target, size, digest)
            if not remote_files[file].is_valid_copy(target, cache_directory):
                _upload_file(file, target)
    return remote_files


def _upload_file(file: Path, target: StoragePath) -> None:
    if isinstance(target, Path):
        with stage_atomic_write(target) as temporary_path:
            shutil.copyfile(file, temporary_path)
    else:
        target.fs.put_file(str(file), target.path)
