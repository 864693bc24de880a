"""A file lock that allows one driver per sweep. The kernel releases it when the driver exits.

Some shared file systems lock a file only within each host. So a driver also touches a heartbeat file,
`LOCK_PATH@HOST`, from which other hosts detect it.
"""

import fcntl
import os
import platform
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from texbias.errors import InputError
from texbias.io.files import sanitize_file_name

_HEARTBEAT_INTERVAL_SECONDS = 2.0
_HEARTBEAT_EXPIRY_SECONDS = 20.0

_MAINTENANCE_NAME = "(delete, gc or import)"


@contextmanager
def acquire_driver_lock(name: str, output_directory: Path) -> Iterator[str]:
    """Hold the sweep's lock, and yield the driver's id: `HOST:LOCK_PATH`."""
    path = _get_lock_path(name, output_directory)
    conflict = InputError(
        f"The sweep {name!r} is already running in {output_directory}. Wait for it, or stop it."
    )
    try:
        lock = FileLock(path).acquire(timeout=1)
    except Timeout:
        raise conflict from None
    # The heartbeat starts before the check, so that of two concurrent drivers at least one sees the other.
    with lock, _renew_heartbeat(Path(f"{path}@{platform.node()}")):
        for heartbeat_path in _list_remote_heartbeats(path.parent, path.name):
            if _wait_for_renewal(heartbeat_path):
                raise conflict
            heartbeat_path.unlink(missing_ok=True)
        if name != _MAINTENANCE_NAME and _is_held(_get_lock_path(_MAINTENANCE_NAME, output_directory)):
            raise InputError(
                f"`texbias delete`, `gc` or `import` is changing {output_directory}. Wait for it."
            )
        yield f"{platform.node()}:{path}"


@contextmanager
def exclude_drivers(output_directory: Path) -> Iterator[None]:
    """Raise `InputError` if any driver runs in `output_directory`, and keep new ones from starting."""
    # Each side takes its own lock before it tests the other's, so at least one of them yields.
    with acquire_driver_lock(_MAINTENANCE_NAME, output_directory):
        own_path = _get_lock_path(_MAINTENANCE_NAME, output_directory)
        for path in sorted(own_path.parent.glob("*.sweep")):
            if path != own_path and _is_held(path):
                raise InputError(
                    f"The sweep {path.stem!r} is running in {output_directory}. Wait for it, or stop it."
                )
        yield


def _get_lock_path(name: str, output_directory: Path) -> Path:
    return (output_directory / "locks" / f"{sanitize_file_name(name)}.sweep").resolve()


def _is_held(path: Path) -> bool:
    heartbeat_times = map(_read_heartbeat_time, _list_remote_heartbeats(path.parent, path.name))
    return _is_locked(path) or any(map(_is_recent, heartbeat_times))


def is_driver_alive(driver_id: str) -> bool | None:
    """Whether the driver still runs, or None if it is on another host and no recent heartbeat is visible."""
    host, _, path = driver_id.partition(":")
    if host == platform.node():
        return _is_locked(Path(path))
    return _is_recent(_read_heartbeat_time(Path(f"{path}@{host}"))) or None


def find_host_with_unshared_lock(output_directory: Path) -> str | None:
    """Return another host whose driver runs in `output_directory` although its lock is not visible here."""
    for heartbeat_path in _list_remote_heartbeats(output_directory / "locks", "*.sweep"):
        lock_name, _, host = heartbeat_path.name.partition("@")
        lock_path = heartbeat_path.with_name(lock_name)
        # The lock is tested again, since a new driver may have started on that host during the wait.
        if not _is_locked(lock_path) and _wait_for_renewal(heartbeat_path) and not _is_locked(lock_path):
            return host
    return None


def _is_locked(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)  # shared, so that readers do not see each other
    except FileNotFoundError, NotADirectoryError, IsADirectoryError:
        return False
    except OSError:  # also without `flock`, where FileLock's file exists only while it is held
        return True
    return False


@contextmanager
def _renew_heartbeat(path: Path) -> Iterator[None]:
    is_released = threading.Event()

    def renew_until_released() -> None:
        while not is_released.wait(_HEARTBEAT_INTERVAL_SECONDS):
            with suppress(OSError):
                path.touch()

    path.touch()
    thread = threading.Thread(target=renew_until_released, daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_released.set()
        thread.join()
        path.unlink(missing_ok=True)


def _list_remote_heartbeats(directory: Path, lock_pattern: str) -> list[Path]:
    paths = directory.glob(f"{lock_pattern}@*")
    return [path for path in paths if path.name.partition("@")[2] != platform.node()]


def _read_heartbeat_time(path: Path) -> float:
    """Return 0 if there is no heartbeat. NFS revalidates cached attributes on `open`, but not on `stat`."""
    try:
        with path.open("rb") as file:
            return os.fstat(file.fileno()).st_mtime
    except OSError:
        return 0


def _is_recent(heartbeat_time: float) -> bool:
    return time.time() - heartbeat_time < _HEARTBEAT_EXPIRY_SECONDS


def _wait_for_renewal(path: Path) -> bool:
    """Return False once the heartbeat is removed or has expired, as that of a killed driver does."""
    first_time, deadline = _read_heartbeat_time(path), time.monotonic() + _HEARTBEAT_EXPIRY_SECONDS
    while _is_recent(current_time := _read_heartbeat_time(path)) and time.monotonic() < deadline:
        if current_time != first_time:
            return True
        time.sleep(_HEARTBEAT_INTERVAL_SECONDS / 10)
    return False
