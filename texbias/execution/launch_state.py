"""Detects the clusters that `ray up` started from this checkout, without Ray or the network.

`ray up` leaves only two things on the launching machine that identify a cluster, both in the temporary
directory: the resolved configuration (`ray-config-HASH`) and, for the `local` provider, the node table
(`ray/cluster-NAME.state`). A reboot removes them, and any user can create them. So the files that this user
owns are copied to a private state directory for each cluster file, and only that directory is read.
"""

import glob
import json
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from texbias.errors import InputError
from texbias.io.files import sanitize_file_name, stage_atomic_write
from texbias.io.yaml_file import load_yaml

_TEMPLATES = ("ray_cluster.yaml", "docs/lab_cluster.yaml")
_PLACEHOLDER = "YOUR-"

# In a state directory: the identity of the cluster that was started from the cluster file.
_IDENTITY_FILE = "identity.json"


def find_launched_clusters() -> list[Path]:
    """Return a cluster file for each cluster that has a launch record in this checkout."""
    files_by_identity: dict[str, Path] = {}
    for file in list_cluster_files():
        with suppress(FileNotFoundError):
            files_by_identity.setdefault((sync_state_directory(file) / _IDENTITY_FILE).read_text(), file)
    return list(files_by_identity.values())


def find_configured_template() -> Path | None:
    """Return a filled-in template, if `ray up` may have run on it without leaving temporary files here."""
    if not (Path.home() / ".ray/auth_token").exists():  # `ray up` creates it, but so does `ray.init`
        return None
    templates = (file for file in list_cluster_files() if any(map(file.match, _TEMPLATES)))
    return next((file for file in templates if _PLACEHOLDER.encode() not in file.read_bytes()), None)


def list_cluster_files() -> list[Path]:
    """Return the templates and top-level YAML files of the checkout that contains the working directory."""
    working_directory = Path.cwd()
    for checkout in (working_directory, *working_directory.parents):
        if (checkout / _TEMPLATES[0]).is_file():
            break
    else:
        return []
    files = dict.fromkeys([*(checkout / name for name in _TEMPLATES), *sorted(checkout.glob("*.y*ml"))])
    # A cluster file can run commands on this machine, so another user's is trusted only with their code.
    is_running_checkout = Path(__file__).resolve().parents[2] == checkout
    return [
        file.relative_to(working_directory, walk_up=True)
        for file in files
        if file.is_file() and (is_running_checkout or file.lstat().st_uid == os.getuid())
    ]


def sync_state_directory(cluster_file: Path) -> Path:
    """Copy Ray's temporary files for `cluster_file` to its state directory, and return that directory."""
    directory, config = _get_state_directory(cluster_file), _read_config(cluster_file)
    if not config:
        return directory
    # The latest of several copies is written last.
    for file, content in _find_config_caches(_get_identity(config)):
        _write_if_changed(create_state_directory(cluster_file) / file.name, content)
        record_launch(cluster_file)
    for file, content in _read_user_owned_files(
        f"ray/cluster-{glob.escape(str(config['cluster_name']))}.state"
    ):
        # After a reboot, any `ray` command writes an empty table, with no node running or torn down.
        if b'"running"' in content or b'"teardown_complete"' in content:
            _write_if_changed(create_state_directory(cluster_file) / "ray" / file.name, content)
    return directory


def create_state_directory(cluster_file: Path) -> Path:
    (directory := _get_state_directory(cluster_file)).mkdir(mode=0o700, parents=True, exist_ok=True)
    return directory


def record_launch(cluster_file: Path) -> None:
    """Later edits of `cluster_file` do not undo this; only `delete_launch_record` does."""
    identity = _get_identity(_read_config(cluster_file))
    _write_if_changed(create_state_directory(cluster_file) / _IDENTITY_FILE, identity.encode())


def delete_launch_record(cluster_file: Path) -> bool:
    """Remove the record of `cluster_file`, and Ray's caches that would restore it. False if it had none."""
    record = sync_state_directory(cluster_file) / _IDENTITY_FILE
    if not record.exists():
        return False
    for file, _ in _find_config_caches(record.read_text()):
        file.unlink()
    shutil.rmtree(record.parent)
    return True


def _get_state_directory(cluster_file: Path) -> Path:
    root = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
    return root / "texbias/clusters" / sanitize_file_name(str(cluster_file.resolve()))


def _read_config(cluster_file: Path) -> dict[str, Any]:
    """Return {} unless it is a cluster file. Ray reports the errors in an invalid one."""
    with suppress(OSError, InputError):
        match load_yaml(cluster_file):
            case {"cluster_name": _, "provider": dict()} as config:
                return config
    return {}


def _get_identity(config: dict[str, Any]) -> str:
    """Return the fields that Ray locates a head by. An unedited template has a different identity."""
    provider = [str(config.get("provider", {}).get(name)) for name in ("type", "region", "head_ip")]
    return json.dumps(
        [str(config.get("cluster_name")), *provider, _PLACEHOLDER in str(config.get("setup_commands"))]
    )


def _find_config_caches(identity: str) -> Iterator[tuple[Path, bytes]]:
    for file, content in _read_user_owned_files("ray-config-*"):
        try:
            cached_identity = _get_identity(json.loads(content)["config"])
        except ValueError, KeyError:  # Ray does not write it atomically
            continue
        if cached_identity == identity:
            yield file, content


def _read_user_owned_files(pattern: str) -> list[tuple[Path, bytes]]:
    """Read this user's regular files that match `pattern` in Ray's temporary directories, oldest first."""
    directories = {
        Path(name).resolve() for name in (tempfile.gettempdir(), os.getenv("RAY_TMPDIR", "/tmp"), "/tmp")
    }
    matches = []
    for path in (path for directory in directories for path in directory.glob(pattern)):
        # The owner is checked on the descriptor: anyone can replace a file in /tmp/ray after a check by name.
        with suppress(OSError), os.fdopen(os.open(path, os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            status = os.fstat(file.fileno())
            if status.st_uid == os.getuid() and stat.S_ISREG(status.st_mode):
                matches.append((status.st_mtime, path, file.read()))
    return [(path, content) for _, path, content in sorted(matches)]


def _write_if_changed(path: Path, content: bytes) -> None:
    if not path.exists() or path.read_bytes() != content:
        with stage_atomic_write(path) as temporary_path:
            temporary_path.write_bytes(content)
