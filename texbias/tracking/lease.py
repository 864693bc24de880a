"""A lease that allows one driver per sweep in a shared store, where drivers cannot share lock files.

The holder periodically renews an experiment tag. Another driver can acquire it once the tag stops changing.
"""

import threading
import time
from contextlib import suppress
from typing import TYPE_CHECKING

from texbias.errors import InputError
from texbias.tracking.driver_lock import is_driver_alive

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Experiment

LEASE_TAG = "texbias.lease"
_RENEWAL_INTERVAL_SECONDS = 4
_EXPIRY_SECONDS = 15


def get_lease_holder(experiment: Experiment) -> str | None:
    """The driver that renewed the lease recently. For display only, since it assumes synchronized clocks."""
    renewal_time, driver = _parse_lease_tag(experiment)
    return driver if driver and time.time() - float(renewal_time) < 60 else None


def _parse_lease_tag(experiment: Experiment) -> tuple[str, str]:
    renewal_time, _, driver = experiment.tags.get(LEASE_TAG, "").partition(" ")
    return renewal_time, driver


class Lease:
    def __init__(self, client: MlflowClient, experiment_id: str, driver: str) -> None:
        self._client, self._experiment_id, self._driver = client, experiment_id, driver
        self._released = threading.Event()
        self.is_lost = False
        self._acquire()
        self._thread = threading.Thread(target=self._renew_until_released, daemon=True)
        self._thread.start()

    def _read_tag(self) -> tuple[str, str]:
        return _parse_lease_tag(self._client.get_experiment(self._experiment_id))

    def _write_tag(self, text: str) -> None:
        self._client.set_experiment_tag(self._experiment_id, LEASE_TAG, text)

    def _acquire(self) -> None:
        previous, deadline = self._read_tag(), time.monotonic() + _EXPIRY_SECONDS
        while (
            previous[1] not in ("", self._driver)
            and is_driver_alive(previous[1]) is not False
            and time.monotonic() < deadline
        ):
            time.sleep(1)
            if (current := self._read_tag()) != previous and current[1]:
                raise _create_conflict_error(current[1])
            previous = current
        self._write_tag(f"{time.time()} {self._driver}")
        time.sleep(1)  # MLflow has no compare-and-set: of two concurrent writes, the later wins
        if (driver := self._read_tag()[1]) != self._driver:
            raise _create_conflict_error(driver)

    def renew(self) -> None:
        """Raises if the store is unreachable. Sets `is_lost` if another driver has taken over."""
        self.is_lost = self.is_lost or self._read_tag()[1] != self._driver
        if not self.is_lost:
            self._write_tag(f"{time.time()} {self._driver}")

    def _renew_until_released(self) -> None:
        while not self._released.wait(_RENEWAL_INTERVAL_SECONDS):
            with suppress(Exception):  # the writer reports an outage
                self.renew()

    def close(self) -> None:
        self._released.set()
        self._thread.join()
        with suppress(Exception):  # an unreleased lease expires
            if self._read_tag()[1] == self._driver:
                self._write_tag("")


def _create_conflict_error(driver: str) -> InputError:
    host = driver.partition(":")[0]
    return InputError(f"This sweep is already running on {host}. Wait for it, or stop it.")
