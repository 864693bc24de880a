"""The run storage: a directory for each key, with the weights and results of each of its trainings.

A weights file is named by its content, and a result by its training and stimuli. So no training overwrites
another's files, and a result can only be paired with its own weights, without a lock or a conditional write.
"""

import hashlib
import shutil
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock

from texbias.errors import InputError
from texbias.io.files import stage_atomic_write
from texbias.io.paths import StoragePath, list_directory, remove_file
from texbias.storage.result import NO_WEIGHTS_DIGEST, TRAINING_ID_KEY, WEIGHTS_DIGEST_KEY, Result
from texbias.storage.reuse import ReuseRequirements, StoredTraining
from texbias.storage.tensor_files import (
    FileStatus,
    get_damage_marker,
    get_file_status,
    is_intact_archive,
    is_latest_weights_link,
    serialize_to_buffer,
)

if TYPE_CHECKING:
    import torch

type Weights = dict[str, torch.Tensor]


@dataclass(frozen=True)
class RunStorage:
    root: StoragePath
    stimuli_fingerprint: str

    def list_keys(self) -> set[str]:
        return {entry.name for entry in list_directory(self.root)}

    def get_weights_path(self, key: str, digest: str = "") -> StoragePath:
        """Without `digest`, the path of published weights, or of a training before 0.4.0."""
        return self.root.joinpath(key, _join_name("weights", digest) + ".pt")

    def get_result_path(self, key: str, environment: Mapping[str, str]) -> StoragePath:
        name = _join_name("result", self.stimuli_fingerprint, environment.get(TRAINING_ID_KEY, ""))
        return self.root.joinpath(key, f"{name}.json")

    def get_checkpoint_path(self, key: str, requirements: ReuseRequirements) -> StoragePath:
        """A checkpoint is resumed only under the conditions that it was trained under."""
        conditions = requirements.is_plain, requirements.rerun_start_time, requirements.parent_digest
        digest = _hash_content(repr(conditions).encode()) if any(conditions) else ""
        return self.root / key / f"{_join_name('checkpoint', self.stimuli_fingerprint, digest)}.pt"

    def get_weights_status(
        self, key: str, environment: Mapping[str, str], listing: set[str] | None = None
    ) -> FileStatus:
        if (digest := environment.get(WEIGHTS_DIGEST_KEY, "")) == NO_WEIGHTS_DIGEST:
            return "missing"
        return get_file_status(self.get_weights_path(key, digest), listing)

    def list_objects(self, key: str = "") -> set[str]:
        """List the object paths of an object store, or of one `key`, in one request per 1,000 objects."""
        return set() if isinstance(root := self.root / key, Path) else set(root.fs.find(root.path))

    def list_trainings(self, key: str) -> tuple[list[StoredTraining], list[StoragePath]]:
        """Return a training for each readable result of `key`, on any stimuli, and the damaged files."""
        trainings, damaged_files, listing = [], [], self.list_objects(key)
        for path in sorted(list_directory(self.root / key)):
            if not fnmatch(path.name, "result-*.json"):
                continue
            try:
                result = Result.from_json(path.read_bytes(), path)
            except ValueError:
                damaged_files.append(path)
                continue
            environment = result.environment
            has_same_stimuli = path.name == self.get_result_path(key, environment).name
            weights_status = self.get_weights_status(key, environment, listing)
            trainings.append(
                StoredTraining(
                    result.status, result.curve[-1][1], environment, has_same_stimuli, weights_status, result
                )
            )
        return trainings, damaged_files

    def save_training(self, key: str, result: Result, weights: Weights | None) -> Result:
        """Save a result that has a training id. Returns it with the digest of `weights`."""
        content = None if weights is None else serialize_to_buffer(weights)
        digest = NO_WEIGHTS_DIGEST if content is None else _hash_content(content)
        result = replace(result, environment=result.environment | {WEIGHTS_DIGEST_KEY: digest})
        if content is not None:
            self.save_weights(key, content, digest)
            self._link_latest_weights(key, digest)
        self.save_result(key, result)  # written last, because it marks the training as complete
        return result

    def import_training(self, key: str, result: Result, content: bytes) -> StoragePath:
        """Save another storage's training, and return its weights' path. No other training is overwritten."""
        digest = result.environment.get(WEIGHTS_DIGEST_KEY, "")
        if not is_intact_archive(content) or digest not in ("", _hash_content(content)):
            raise ValueError(f"the weights of the run {key} do not match their checksum.")
        path = self.get_weights_path(key, digest)
        # Before 0.4.0, all trainings of a key had one path.
        if not digest and path.exists() and path.read_bytes() != content:
            raise InputError(f"{path} holds other weights of the run {key}. Choose another --out.")
        self.save_weights(key, content, digest)
        if digest:
            self._link_latest_weights(key, digest)
        self.save_result(key, result)
        return path

    def save_result(self, key: str, result: Result) -> None:
        with self._lock_key(key):
            write_atomically(self.get_result_path(key, result.environment), result.to_json().encode())

    def save_weights(self, key: str, content: bytes | memoryview, digest: str = "") -> None:
        with self._lock_key(key):
            write_atomically(path := self.get_weights_path(key, digest), content)
            remove_file(get_damage_marker(path))

    def _link_latest_weights(self, key: str, digest: str) -> None:
        """Symlink `KEY/weights.pt` for users' scripts, unless a result before 0.4.0 may refer to it."""
        link = self.get_weights_path(key)
        if not isinstance(link, Path) or (link.exists() and not is_latest_weights_link(link)):
            return
        if all(path.name.count("-") > 1 for path in link.parent.glob("result-*.json")):
            # Some file systems do not support symlinks.
            with suppress(OSError), self._lock_key(key), stage_atomic_write(link) as temporary_path:
                temporary_path.symlink_to(self.get_weights_path(key, digest).name)

    def save_checkpoint(self, key: str, requirements: ReuseRequirements, checkpoint: dict[str, Any]) -> None:
        with self._lock_key(key):
            write_atomically(self.get_checkpoint_path(key, requirements), serialize_to_buffer(checkpoint))

    def remove_checkpoint(self, key: str, requirements: ReuseRequirements) -> None:
        with self._lock_key(key):
            remove_file(self.get_checkpoint_path(key, requirements))
            if isinstance(self.root, Path):  # remove a killed worker's temporary files
                for partial_directory in (self.root / key).glob(".partial-*"):
                    shutil.rmtree(partial_directory, ignore_errors=True)

    def _lock_key(self, key: str) -> AbstractContextManager[object]:
        """Prevents `remove_checkpoint` from removing a file that another sweep is writing."""
        return FileLock(self.root / key / ".lock") if isinstance(self.root, Path) else nullcontext()


def write_atomically(path: StoragePath, content: bytes | memoryview) -> None:
    """An object store's writes are already atomic."""
    if isinstance(path, Path):
        with stage_atomic_write(path) as temporary_path:
            temporary_path.write_bytes(content)
    else:
        with path.open("wb") as file:
            file.write(content)


def _join_name(*parts: str) -> str:
    return "-".join(filter(None, parts))


def _hash_content(content: bytes | memoryview) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
