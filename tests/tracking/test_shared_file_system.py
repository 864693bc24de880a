"""Drivers and readers on different hosts. tests/cluster/test_slurm.py repeats these with real hosts."""

import platform
import shutil
import sqlite3
from contextlib import closing, contextmanager

import pytest

from texbias.errors import InputError
from texbias.tracking import driver_lock
from texbias.tracking.driver_lock import acquire_driver_lock, is_driver_alive
from texbias.tracking.store import TrackingStore


@pytest.fixture
def output_directory(store, tmp_path, monkeypatch):
    monkeypatch.setattr(driver_lock, "_HEARTBEAT_INTERVAL_SECONDS", 0.05)
    shutil.copy(store.output_directory / "mlflow.db", tmp_path)
    return tmp_path


@contextmanager
def run_remote_driver(output_directory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(platform, "node", lambda: "compute")
        with acquire_driver_lock("sweep", output_directory) as driver_id:
            patch.undo()
            yield driver_id


def test_reader_sees_the_driver_of_another_host(output_directory):
    with run_remote_driver(output_directory) as driver_id:
        assert is_driver_alive(driver_id)
        TrackingStore(output_directory)
    assert not is_driver_alive(driver_id)


def test_driver_whose_lock_is_not_visible_excludes_other_hosts(output_directory):
    store = TrackingStore(output_directory)
    with run_remote_driver(output_directory):
        (output_directory / "locks/sweep.sweep").unlink()  # as if it were locked only on that host
        with pytest.raises(InputError, match=r"on compute .* does not share locks"):
            TrackingStore(output_directory)
        with pytest.raises(InputError, match="does not share locks"):
            store.ensure_experiment("other", "", False, "[]")
        with (
            pytest.raises(InputError, match="already running"),
            acquire_driver_lock("sweep", output_directory),
        ):
            pass
    TrackingStore(output_directory)


def test_heartbeat_of_a_killed_driver_expires(output_directory, monkeypatch):
    monkeypatch.setattr(driver_lock, "_HEARTBEAT_EXPIRY_SECONDS", 0.2)
    (output_directory / "locks").mkdir()
    (heartbeat_path := output_directory / "locks/sweep.sweep@compute").touch()
    TrackingStore(output_directory)
    assert not is_driver_alive(f"compute:{output_directory}/locks/sweep.sweep")
    with acquire_driver_lock("sweep", output_directory):
        assert not heartbeat_path.exists()


def test_store_never_stays_in_wal_mode(output_directory):
    def run_pragma(text):
        with closing(sqlite3.connect(output_directory / "mlflow.db")) as connection:
            return connection.execute(f"PRAGMA {text}").fetchone()[0]

    assert run_pragma("journal_mode") == "delete" and run_pragma("journal_mode=WAL") == "wal"
    TrackingStore(output_directory)
    assert run_pragma("journal_mode") == "delete"
