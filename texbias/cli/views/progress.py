"""A sweep's progress: its plan, a line for each run, and a bar where the output supports one."""

import math
import time
from typing import TYPE_CHECKING, Self

from rich.console import Console

from texbias.cli.views.console import create_console, format_count, format_duration, format_percent
from texbias.cli.views.progress_bar import NotebookProgressBar, ProgressBar, TerminalProgressBar
from texbias.storage.result import Result
from texbias.sweep.callbacks import SweepCallback

if TYPE_CHECKING:
    from texbias.planning.jobs import Job
    from texbias.planning.plan import SweepPlan

# Without a bar, the longest interval between two lines while runs train.
_LOG_INTERVAL_SECONDS = 30


class ConsoleCallback(SweepCallback):
    """Prints to `console`. As a context manager, it shows the progress bar."""

    def __init__(self, console: Console) -> None:
        self._bar: ProgressBar | None = None
        if console.is_jupyter:
            # Rich would make each line a separate output, and a notebook shows stderr as an error.
            console = create_console(force_jupyter=False, force_terminal=False)
            self._bar = NotebookProgressBar()
        elif console.is_terminal:
            self._bar = TerminalProgressBar(console)
        self._console = console
        self._work_by_key: dict[str, float] = {}
        self._completed_work, self._ended_count = 0.0, 0
        self._first_report: tuple[float, float] | None = None  # its time, and the work completed by then
        self._print_time = time.monotonic()

    def __enter__(self) -> Self:
        if self._bar:
            self._bar.start("Checking the sweep")
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.stop()

    def on_plan_ready(self, plan: SweepPlan) -> None:
        from texbias.cli.views.plan_view import print_plan

        print_plan(plan, self._console)
        self._plan = plan
        self._run_count = len(plan.jobs_to_run) + len(plan.jobs_to_skip) + plan.remaining_trial_count
        runs = [*plan.expected_runs, *((job, 1) for job in plan.jobs_to_skip)]
        self._total_work = sum(_estimate_work(job, job.recipe.steps) * count for job, count in runs)

    def on_round_start(self, run_count: int) -> None:
        self._run_count = self._ended_count + run_count + self._plan.remaining_trial_count
        self._print_line(f"Adding {format_count(run_count, 'run')} where the answer is uncertain")

    def warn(self, text: str) -> None:
        self._console.print(text)

    def on_phase_start(self, description: str) -> None:
        if self._bar:
            self._bar.update(description)
        else:
            self._console.print(description)

    def on_run_progress(self, job: Job, step: int, is_first: bool) -> None:
        if is_first and job.key not in self._work_by_key:  # exclude the steps of a resumed checkpoint
            self._work_by_key[job.key] = _estimate_work(job, step)
            self._total_work -= self._work_by_key[job.key]
        description = self._record_progress(job, step)
        if not self._bar and time.monotonic() - self._print_time > _LOG_INTERVAL_SECONDS:
            self._print_line(description)

    def on_run_end(self, job: Job, result: Result | None) -> None:
        self._ended_count += 1
        # The remaining steps of a run that ends early must not count as completed work.
        last_step = min(result.curve[-1][0], job.recipe.steps) if result else 0
        self._total_work -= _estimate_work(job, job.recipe.steps - last_step)
        self._record_progress(job, last_step)
        if result is None:
            outcome = "FAILED"
        elif result.status != "finished":
            outcome = f"{result.status} at step {last_step:,}"
        else:
            outcome = _format_scores(result)
        suffix = "" if self._bar else self._format_remaining_time()
        position = f"[{self._ended_count}/{self._run_count}]"
        self._print_line(f"{position} {self._plan.get_run_name(job)}: {outcome}{suffix}")

    def _record_progress(self, job: Job, step: int) -> str:
        """Update the bar, and return its description."""
        work = _estimate_work(job, step)
        self._completed_work += work - self._work_by_key.get(job.key, 0)
        self._work_by_key[job.key] = work
        self._first_report = self._first_report or (time.monotonic(), self._completed_work)
        fraction = self._completed_work / max(self._total_work, self._completed_work, 1)
        description = f"{self._ended_count} of {self._run_count} runs, {fraction:.0%} of the work"
        description += self._format_remaining_time()
        if self._bar:
            self._bar.update(description, fraction)
        return description

    def _format_remaining_time(self) -> str:
        if self._ended_count >= self._run_count:
            return ""
        if (remaining_work := self._total_work - self._completed_work) <= 0:
            return ", scoring"
        start_time, initial_work = self._first_report or (time.monotonic(), 0)
        elapsed_seconds, timed_work = time.monotonic() - start_time, self._completed_work - initial_work
        if elapsed_seconds < 2 or timed_work <= 0:
            return ""
        return f", about {format_duration(remaining_work * elapsed_seconds / timed_work)} left"

    def _print_line(self, line: str) -> None:
        self._console.print(line)
        self._print_time = time.monotonic()


def _format_scores(result: Result) -> str:
    metrics = result.curve[-1][1]
    if not math.isnan(metrics["val_accuracy"]):
        text = f"accuracy {format_percent(metrics['val_accuracy'])}"
        text += " (of a readout)" * bool(metrics.get("shape_task_readout"))
    elif not math.isnan(metrics["task_accuracy"]):
        text = f"task accuracy {format_percent(metrics['task_accuracy'])}"
    else:
        text = f"loss {metrics.get('train_loss', math.nan):.3g}"
    if not metrics.get("stimuli_scored"):
        return text
    hits = f"{metrics['shape_hits']:.0f} shape, {metrics['texture_hits']:.0f} texture hits"
    return f"{text}, shape bias {format_percent(metrics['shape_bias'])} ({hits})"


def _estimate_work(job: Job, step_count: int) -> float:
    """Return a number that is roughly proportional to training time, across architectures and sizes."""
    recipe = job.recipe
    # A frozen backbone saves no activations, so use those of its parent, which has the same architecture.
    size = (job.parent or job).footprint.activation_bytes // (1 if recipe.readout == "none" else 3)
    return step_count * recipe.batch_size * job.pass_count * job.relative_cost * max(1, size)
