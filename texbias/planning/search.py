"""Multi-objective search over accuracy and shape bias, through Optuna's ask-and-tell interface."""

import math
from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from texbias.analysis.tradeoff import find_pareto_front
from texbias.config.fields import is_argument_field
from texbias.config.grid import MAX_RUNS, Grid, Range, get_range_scale
from texbias.config.values import format_value, parse_argument
from texbias.errors import InputError
from texbias.planning.jobs import Job

# A lucky seed can put a run on the front, and so can hide the runs of the next fronts.
_CONFIRMED_FRONT_COUNT = 3


def _create_distribution(name: str, bounds: Range, jobs: Sequence[Job]) -> BaseDistribution:
    takes_integers = is_argument_field(name) and any(
        job.factory.arguments.is_integer(job.recipe, name) for job in jobs
    )
    if takes_integers and isinstance(bounds.low, int) and isinstance(bounds.high, int) and bounds.high > 1:
        return IntDistribution(bounds.low, bounds.high)
    return FloatDistribution(bounds.low, bounds.high, log=get_range_scale(name) == "log")


class ParetoSearch:
    """An in-memory study, which each command rebuilds from the tracking store."""

    def __init__(
        self,
        grid: Grid,
        template_jobs: Sequence[Job],
        trials: int,
        min_accuracy: float,
        metric: str = "shape_bias",
    ) -> None:
        """`template_jobs` has a job for each combination of the axes that are not ranges."""
        if not (0 < trials <= MAX_RUNS and 0 <= min_accuracy <= 1):
            raise InputError(
                f"A search requires trials from 1 to {MAX_RUNS:,} and min_accuracy from 0 to 1, "
                f"got {trials=} and {min_accuracy=}."
            )
        self.trial_count, self.min_accuracy, self.remaining_trial_count = trials, min_accuracy, trials
        self._ranges, self.metric = grid.ranges, metric  # maximised beside accuracy
        self._categorical_axes = [name for name, values in grid.axes.items() if len(values) > 1]
        self._template_jobs: dict[tuple[str, ...], Job] = {}
        for job in template_jobs:
            if self._template_jobs.setdefault(self._get_categories(job), job) is not job:
                raise InputError("In a search, the values of an axis must differ in the axis's own field.")
        self._space: dict[str, BaseDistribution] = {
            name: _create_distribution(name, bounds, template_jobs) for name, bounds in self._ranges.items()
        }
        for index, name in enumerate(self._categorical_axes):
            choices = sorted({categories[index] for categories in self._template_jobs})
            self._space[name] = CategoricalDistribution(choices)
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._study = optuna.create_study(directions=["maximize", "maximize"])
        self._pending_trials: dict[str, optuna.Trial] = {}
        self._known_keys: set[str] = set()
        self._feasible_runs: dict[str, tuple[Job, list[float]]] = {}  # with their scores, by key

    def _get_categories(self, job: Job) -> tuple[str, ...]:
        return tuple(format_value(job.recipe.to_params().get(name)) for name in self._categorical_axes)

    def _get_range_values(self, params: Mapping[str, Any]) -> dict[str, float]:
        """A run has no value for an argument that its component does not take."""
        numbers = {name: parse_argument(params[name]) for name in self._ranges if name in params}
        return {
            name: value if isinstance(value, int | float) else math.nan for name, value in numbers.items()
        }

    def find_matching_job(self, key: str, params: Mapping[str, str]) -> Job | None:
        """Return the job of a logged run, if the run is in the search space and used the same images."""
        numbers = self._get_range_values(params)
        ranges = self._ranges
        if not all(ranges[name].low <= value <= ranges[name].high for name, value in numbers.items()):
            return None
        # Datasets are compared by fingerprint, because their names can change.
        candidates = (
            job.replace_values(**numbers)
            for job in self._template_jobs.values()
            if params["data_fingerprint"] == job.subset.fingerprint and params["arch"] == job.recipe.arch
        )
        if job := next((candidate for candidate in candidates if candidate.key == key), None):
            self._known_keys.add(key)
        return job

    def ask(self) -> Job | None:
        """Return a new job, or None if no trial remains or 100 proposals in a row are duplicates."""
        for attempt in range(100 if self.remaining_trial_count > 0 else 0):
            # Reseed each proposal, so that a resumed search does not repeat its first proposals.
            self._study.sampler = optuna.samplers.TPESampler(seed=100 * len(self._known_keys) + attempt)
            trial = self._study.ask(self._space)
            template = self._template_jobs.get(tuple(trial.params[name] for name in self._categorical_axes))
            numbers = {
                name: min(max(float(f"{trial.params[name]:.4g}"), bounds.low), bounds.high)
                for name, bounds in self._ranges.items()
            }
            if template and (job := template.replace_values(**numbers)).key not in self._known_keys:
                self._known_keys.add(job.key)
                self._pending_trials[job.key] = trial
                self.remaining_trial_count -= 1
                return job
            self._study.tell(trial, state=optuna.trial.TrialState.FAIL)
        return None

    def tell(self, job: Job, status: str, metrics: Mapping[str, float]) -> None:
        """A run that did not finish, or whose `metric` is NaN, gets the largest constraint violation."""
        values = [metrics.get(name, math.nan) for name in ("val_accuracy", self.metric)]
        is_valid = status == "finished" and not math.isnan(sum(values))
        values, violation = (values, self.min_accuracy - values[0]) if is_valid else ([0.0, 0.0], 2.0)
        if violation <= 0:
            self._feasible_runs[job.key] = job, values
        if trial := self._pending_trials.pop(job.key, None):
            trial.set_constraint("accuracy", violation)
            trial.set_user_attr("key", job.key)
            self._study.tell(trial, values)
            return
        params: dict[str, Any] = {name: bounds.low for name, bounds in self._ranges.items()}
        params |= self._get_range_values(job.recipe.to_params())
        self._study.add_trial(
            optuna.trial.create_trial(
                params=params | dict(zip(self._categorical_axes, self._get_categories(job), strict=True)),
                distributions=self._space,
                values=values,
                constraints={"accuracy": violation},
                user_attrs={"key": job.key},
            )
        )

    def list_candidates(self, max_count: int) -> list[Job]:
        """Return the feasible runs to confirm: the front, then the front of the others, and so on."""
        runs, candidates = [run for _, run in sorted(self._feasible_runs.items())], list[Job]()
        runs.sort(key=lambda run: -run[1][1])  # a truncated front keeps its most shape-biased runs
        for _ in range(_CONFIRMED_FRONT_COUNT):
            if runs:
                is_on_front = find_pareto_front(*np.array([values for _, values in runs]).T)
                candidates += [job for job, _ in compress(runs, is_on_front)]
                runs = list(compress(runs, ~is_on_front))
        return candidates[:max_count]

    def get_pareto_front(self) -> list[str]:
        """Return the keys of the feasible runs that are non-dominated in accuracy and `metric`."""
        return [trial.user_attrs["key"] for trial in self._study.best_trials]
