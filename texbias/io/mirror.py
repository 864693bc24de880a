"""A local copy of a directory in object storage."""

import json
from pathlib import Path, PurePosixPath

from upath import UPath

from texbias.errors import InputError
from texbias.io.files import require_disk_space, sanitize_file_name, stage_atomic_write
from texbias.io.threads import map_threaded


def get_mirror_directory(remote: UPath, cache: Path) -> Path:
    return (cache / "mirrors" / sanitize_file_name(str(remote).rstrip("/"))).absolute()


def sync_mirror(remote: UPath, cache: Path) -> Path:
    """Download new and changed files, delete those that `remote` lacks, and return the local directory."""
    local_root, remote_root = get_mirror_directory(remote, cache), PurePosixPath(remote.path)
    try:
        listing = remote.fs.find(remote.path, detail=True)
    except Exception as error:  # each file system raises its own exception types
        raise InputError(f"Cannot read {remote}: {error}") from None
    files = {
        str(PurePosixPath(path).relative_to(remote_root)): info
        for path, info in listing.items()
        if not path.endswith("/")
    }
    if not files or "." in files or any(".." in PurePosixPath(name).parts for name in files):
        raise InputError(f"{remote} does not exist, or is not a directory.")
    versions = {name: str(info.get("ETag") or info.get("etag") or info) for name, info in files.items()}
    index_path = local_root / ".versions.json"
    try:
        local_versions = json.loads(index_path.read_bytes())
    except (FileNotFoundError, ValueError):
        local_versions = {}

    def is_current(name: str) -> bool:
        if local_versions.get(name) != versions[name] or not (local_root / name).exists():
            return False
        return (local_root / name).stat().st_size == files[name]["size"]

    stale_names = [name for name in files if not is_current(name)]
    require_disk_space(local_root, sum(files[name]["size"] for name in stale_names), f"A copy of {remote}")

    def download_file(name: str) -> None:
        with stage_atomic_write(local_root / name) as temporary_path:
            remote.fs.get_file(str(remote_root / name), str(temporary_path))

    list(map_threaded(download_file, stale_names))
    for file in list(local_root.rglob("*")):
        if file.is_file() and file != index_path and str(file.relative_to(local_root)) not in files:
            file.unlink()
    with stage_atomic_write(index_path) as temporary_path:
        temporary_path.write_text(json.dumps(versions))
    return local_root
