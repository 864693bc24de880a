"""The record of which tracking stores use a storage. One store cannot tell what another still needs."""

import hashlib
import re
import uuid
from pathlib import Path

from filelock import FileLock

from texbias.io.paths import StoragePath, list_directory
from texbias.storage.run_storage import write_atomically

_DIRECTORY_NAME, _ID_FILE = ".stores", ".store-id"
_LOCAL_URI_PATTERN = re.compile(r"^sqlite:|[/@](localhost|127\.0\.0\.1)\b")


def _get_marker_path(root: StoragePath, output_directory: Path, tracking_uri: str | None) -> StoragePath:
    identity = tracking_uri or str(output_directory.resolve())
    # A path or a local URI names another store on each machine, such as the head of each new cluster.
    if (not tracking_uri or _LOCAL_URI_PATTERN.search(tracking_uri)) and (
        output_directory / _ID_FILE
    ).exists():
        identity += (output_directory / _ID_FILE).read_text()
    return root / _DIRECTORY_NAME / hashlib.sha256(identity.encode()).hexdigest()[:16]


def _is_default_storage(root: StoragePath, output_directory: Path) -> bool:
    # `runs` itself is not resolved: several results directories may link to one storage.
    return isinstance(root, Path) and root.resolve() == output_directory.resolve() / "runs"


def register_store(root: StoragePath, output_directory: Path, tracking_uri: str | None) -> None:
    """A directory's own `mlflow.db` is not recorded in its own `runs`, so that the directory can move."""
    if tracking_uri or not _is_default_storage(root, output_directory):
        with FileLock(output_directory / "locks" / "store"):
            if not (output_directory / _ID_FILE).exists():
                write_atomically(output_directory / _ID_FILE, uuid.uuid4().hex.encode())
        # A URI can contain a password.
        description = "a store of MLFLOW_TRACKING_URI" if tracking_uri else str(output_directory.resolve())
        if not (marker_path := _get_marker_path(root, output_directory, tracking_uri)).exists():
            write_atomically(marker_path, description.encode())


def list_other_stores(root: StoragePath, output_directory: Path, tracking_uri: str | None) -> list[str]:
    """Describe each other store that has used `root`."""
    own_name = _get_marker_path(root, output_directory, tracking_uri).name
    markers = [path for path in list_directory(root / _DIRECTORY_NAME) if not path.name.startswith(".")]
    stores = [f"{path.read_text()} (recorded in {path})" for path in markers if path.name != own_name]
    if isinstance(root, Path) and root.resolve().name == "runs":
        database_path = root.resolve().with_name("mlflow.db")
        if database_path.exists() and (tracking_uri or not _is_default_storage(root, output_directory)):
            stores.append(str(database_path))
    return stores
