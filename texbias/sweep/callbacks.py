"""The interface through which a sweep reports its progress."""

from typing import TYPE_CHECKING

from texbias.storage.result import Result

if TYPE_CHECKING:
    from texbias.planning.jobs import Job
    from texbias.planning.plan import SweepPlan


class SweepCallback:
    """Receives a sweep's events. This base class ignores them."""

    def on_plan_ready(self, plan: SweepPlan) -> None: ...

    def on_round_start(self, run_count: int) -> None:
        """`--seeds auto` has added `run_count` runs that need a worker."""

    def on_phase_start(self, description: str) -> None: ...

    def warn(self, text: str) -> None:
        """May be called from another thread."""

    def on_run_progress(self, job: Job, step: int, is_first: bool) -> None:
        """`is_first` marks the start of an attempt, which may resume from a checkpoint."""

    def on_run_end(self, job: Job, result: Result | None) -> None:
        """`result` is None if the run failed."""
