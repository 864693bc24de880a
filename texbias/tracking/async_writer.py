"""Writing a sweep's runs to MLflow on a background thread, so that training never blocks on the store."""

import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence

from texbias.errors import InputError
from texbias.storage.result import MetricCurve, Result
from texbias.tracking.lease import Lease
from texbias.tracking.run_writer import RunMetadata, RunOutcome, RunRecord, RunWriter
from texbias.tracking.store import LoggedRun, TrackingStore

FLUSH_TIMEOUT_SECONDS = 300
_RETRY_INTERVAL_SECONDS = 2
_MAX_PENDING_RUNS = 200


class AsyncRunWriter:
    """Buffers each run's latest state, and retries until it is written. The caller holds the driver lock."""

    def __init__(
        self,
        store: TrackingStore,
        experiment_id: str,
        previous_runs: Sequence[LoggedRun],
        driver: str,
        stimuli: Sequence[tuple[str, ...]],
        lease: Lease | None = None,
        warn: Callable[[str], None] = print,
    ) -> None:
        self._writer = RunWriter(store, experiment_id, driver, stimuli)
        self._writer.reconcile_runs(previous_runs)
        self._lease, self._warn = lease, warn
        self._active_records: dict[str, RunRecord] = {}
        self._pending_records: dict[str, RunRecord] = {}
        self._condition = threading.Condition()
        self._last_error: Exception | None = None  # None after a successful write
        self._is_closing, self._flush_deadline = False, math.inf
        self._thread = threading.Thread(target=self._write_pending_records, daemon=True)
        self._thread.start()

    def start_run(self, metadata: RunMetadata) -> None:
        self._active_records[metadata.key] = RunRecord(metadata)
        self.log_points(metadata.key, [])

    def log_points(self, key: str, points: MetricCurve) -> None:
        self._enqueue_update(self._active_records[key], points)

    def complete_run(self, key: str, result: Result, tags: Mapping[str, str]) -> None:
        record = self._active_records.pop(key)
        new_points = result.curve[len(record.curve) :]
        self._enqueue_update(record, new_points, RunOutcome(result.status, tags, result))

    def fail_run(self, key: str, traceback: str) -> None:
        self._enqueue_update(self._active_records.pop(key), [], RunOutcome("failed", traceback=traceback))

    def _enqueue_update(
        self, record: RunRecord, points: MetricCurve, outcome: RunOutcome | None = None
    ) -> None:
        self.check_lease()
        with self._condition:
            record.curve, record.outcome = record.curve + points, outcome
            self._pending_records[record.metadata.key] = record
            self._condition.notify()

    @property
    def is_backlogged(self) -> bool:
        """Whether results arrive faster than a reachable store accepts them."""
        return len(self._pending_records) > _MAX_PENDING_RUNS and self._last_error is None

    def check_lease(self) -> None:
        if self._lease and self._lease.is_lost:
            raise InputError("Another driver took this sweep over while MLflow was unreachable.")

    def close(self, flush_timeout: float = FLUSH_TIMEOUT_SECONDS) -> None:
        """Mark active runs as interrupted and flush, retrying failed writes for `flush_timeout` seconds.

        With `flush_timeout=0` it raises nothing, so it cannot mask an exception that is being handled.
        """
        with self._condition:
            for key, record in self._active_records.items():
                record.outcome, self._pending_records[key] = RunOutcome("interrupted"), record
            self._is_closing, self._flush_deadline = True, time.monotonic() + flush_timeout
            self._condition.notify()
        self._thread.join()
        if not flush_timeout:
            return
        self.check_lease()
        if self._pending_records:
            raise OSError(
                f"Writing to MLflow failed: {self._last_error}\n"
                "The results are in the storage. Repeat the command to log them."
            )

    def _write_pending_records(self) -> None:
        while True:
            with self._condition:
                self._condition.wait_for(lambda: self._pending_records or self._is_closing)
                if not self._pending_records:
                    return
                key = next(iter(self._pending_records))
                record = self._pending_records.pop(key)
                curve, outcome = record.curve, record.outcome
            try:
                if self._lease and self._last_error:
                    self._lease.renew()
                if self._lease and self._lease.is_lost:
                    return
                self._writer.write(record, curve, outcome)
            except Exception as error:
                if self._last_error is None:
                    self._warn(f"A write to MLflow failed and will be tried again: {str(error)[:200]}")
                with self._condition:
                    self._last_error = error
                    self._pending_records.setdefault(key, record)
                if time.monotonic() >= self._flush_deadline:
                    return
                time.sleep(_RETRY_INTERVAL_SECONDS)
            else:
                self._last_error = None
