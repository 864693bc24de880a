"""`--seeds auto`: adds seeds in rounds, to the cells whose scores can still change the sweep's answer."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from texbias.analysis.stats.adaptive_intervals import estimate_rows
from texbias.analysis.stats.seed_allocation import (
    SCORE_NAMES,
    SeedQuestion,
    estimate_answer,
    select_next_cells,
)
from texbias.config.seeds import SeedSettings
from texbias.data.sources.stimuli import Stimuli
from texbias.errors import InputError
from texbias.measures.cue_conflict import get_scored_mask, get_shared_classes
from texbias.planning.jobs import Job

_SEED_LIMIT = 2**32


def check_cells(settings: SeedSettings, cells: Sequence[Job], stimuli: Stimuli, is_search: bool) -> None:
    if not is_search and settings.budget <= len(cells):
        raise InputError(
            f"--budget must exceed the {len(cells):,} cells, which each run once, got {settings.budget:,}. "
            f"Try --budget {3 * len(cells)}."
        )
    heads = {tuple(cell.problem.head.output_objects) for cell in cells if not cell.subset.labels.is_pooled}
    has_bias = any(get_scored_mask(stimuli, get_shared_classes(stimuli, head)).any() for head in heads)
    if settings.goal != "val_accuracy" and not has_bias:
        raise InputError("These runs have no shape bias, so --seeds auto needs --goal val_accuracy.")


class SeedAllocator:
    """Each command replays the allocation from the first round, on the results that the sweep has.

    A round depends only on the results of the earlier rounds, never on the order in which they arrived.
    """

    def __init__(self, settings: SeedSettings, is_confirmation: bool) -> None:
        """With `is_confirmation`, the cells are a search's runs, whose own seed is not used."""
        self.settings, self.is_confirmation = settings, is_confirmation
        self.cells: list[Job] = []
        self.jobs: dict[str, Job] = {}  # those that count towards the budget, by key
        self.parent_keys: set[str] = set()  # of the runs that a run of this or a later round may start from
        self.is_started = self.is_finished = False
        self._cell_jobs: list[list[Job]] = []  # each cell's, by seed index. Created on demand
        self._run_counts = np.zeros(0, dtype=int)  # of the runs that the replay has reached
        self._results: dict[str, tuple[str, list[float]]] = {}  # the status and the scores, by key

    @property
    def remaining_run_count(self) -> int:
        """The most runs that later rounds can add."""
        return 0 if self.is_finished else max(0, self.settings.budget - len(self.jobs))

    def start(self, cells: Sequence[Job], logged_keys: Collection[str]) -> list[Job]:
        """Return the jobs of the first round and of the cells' logged runs, with their parents."""
        self.cells, self.is_started, self.is_finished = list(cells), True, not cells
        self._indices = {cell.key: index for index, cell in enumerate(cells)}
        self.parent_keys = {cell.parent.key for cell in cells if cell.parent}
        self._cell_jobs, self._run_counts = [[] for _ in cells], np.ones(len(cells), dtype=int)
        # In the order of the keys, so that the order of the axes does not matter.
        self._order = np.argsort([cell.key for cell in cells])
        datasets = np.array([cell.recipe.data for cell in cells])[self._order]
        class_counts = np.array([cell.problem.class_count for cell in cells])[self._order]
        settings = self.settings
        self._question = SeedQuestion(
            settings.goal, settings.tolerance, settings.min_accuracy, datasets, class_counts
        )
        jobs = []
        for cell_index in range(len(cells)):
            seed_index = 0
            while seed_index == 0 or self._get_job(cell_index, seed_index).key in logged_keys:
                jobs += self._list_lineage(cell_index, seed_index)
                seed_index += 1
        self.jobs = {job.key: job for job in jobs if job.is_in_grid}
        return jobs

    def tell(self, job: Job, status: str, metrics: Mapping[str, float]) -> None:
        scores = [metrics.get(name, math.nan) if status == "finished" else math.nan for name in SCORE_NAMES]
        self._results[job.key] = status, scores

    def ask(self) -> list[Job]:
        """Return the next round's new jobs and their parents: none while a run is pending, or at the end."""
        if not self.jobs.keys() <= self._results.keys():
            return []
        jobs: list[Job] = []
        while not (jobs or self.is_finished):
            scores, statuses = self._collect_results(self._run_counts)
            # A failure is not a result, so a cell that has one waits for the next command to retry it.
            is_available = ~(statuses == "failed").any(axis=1)[self._order]
            indices = select_next_cells(
                self._question, scores[:, self._order], self._run_counts[self._order], is_available
            )
            self.is_finished = not indices
            for cell_index in self._order[indices]:
                lineage = self._list_lineage(cell_index, self._run_counts[cell_index])
                new_jobs = {job.key: job for job in lineage if job.is_in_grid and job.key not in self.jobs}
                if len(new_jobs) > self.remaining_run_count:
                    self.is_finished = True
                    break
                self.jobs |= new_jobs
                self._run_counts[cell_index] += 1
                jobs += lineage if new_jobs else []
        return jobs

    def summarize_cells(self) -> pd.DataFrame:
        """Return a row for each cell: its run counts, mean scores with 95% intervals, and `probability`.

        `key` is that of the cell's first run, or of the search's run that it confirms.
        """
        scores, statuses = self._collect_results([len(jobs) for jobs in self._cell_jobs])
        table = pd.DataFrame({"key": [cell.key for cell in self.cells]})
        for status in ("finished", "diverged", "pruned", "failed"):
            table[status] = (statuses == status).sum(axis=1)
        for name, values in zip(SCORE_NAMES, scores, strict=True):
            means, margins = estimate_rows(values, len(table)).to_numpy().T
            table[name] = means
            table[f"{name}_low"], table[f"{name}_high"] = np.clip([means - margins, means + margins], 0, 1)
        answer, rows = estimate_answer(self._question, scores[:, self._order]), np.argsort(self._order)
        return table.assign(
            probability=answer.probabilities[rows],
            selected=answer.is_selected[rows],
            uncertain=answer.is_uncertain[rows],
        )

    def _collect_results(self, run_counts: Collection[int]) -> tuple[np.ndarray, np.ndarray]:
        """Return the scores and the statuses of each cell's first `run_counts` runs."""
        shape = len(self.cells), max(run_counts)
        scores, statuses = np.full((2, *shape), np.nan), np.full(shape, "", dtype=object)
        for cell_index, (jobs, run_count) in enumerate(zip(self._cell_jobs, run_counts, strict=True)):
            for seed_index, job in enumerate(jobs[:run_count]):
                if job.key in self.jobs:
                    statuses[cell_index, seed_index], scores[:, cell_index, seed_index] = self._results[
                        job.key
                    ]
        return scores, statuses

    def _get_job(self, cell_index: int, seed_index: int) -> Job:
        cell, jobs = self.cells[cell_index], self._cell_jobs[cell_index]
        while len(jobs) <= seed_index:
            seed = (cell.recipe.seed + self.is_confirmation + len(jobs)) % _SEED_LIMIT
            is_cell = seed == cell.recipe.seed
            jobs.append(cell if is_cell else cell.factory.create_job(cell.recipe.replace(seed=seed)))
        return jobs[seed_index]

    def _list_lineage(self, cell_index: int, seed_index: int) -> list[Job]:
        """Return the job and its ancestors. An ancestor is in the grid if it is another cell's run."""
        cell, lineage = self.cells[cell_index], [self._get_job(cell_index, seed_index)]
        if cell.key in self.parent_keys:
            self.parent_keys.add(lineage[0].key)
        while cell.parent and (parent := lineage[-1].parent):
            cell = cell.parent
            is_in_grid = cell.key in self._indices
            if is_in_grid:
                self._get_job(self._indices[cell.key], seed_index)
            self.parent_keys.add(parent.key)
            lineage.append(replace(parent, is_in_grid=is_in_grid))
        return lineage
