"""`--seeds auto` against uniform seeding with twice the runs and the same estimator, on simulated sweeps."""

import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from benchmarks.rows import BenchmarkRow, make_row
from benchmarks.simulated_sweeps import SCENARIOS, Scenario, simulate_sweep
from tests.analysis import simulated
from texbias.analysis.heatmap import heatmap_cells
from texbias.analysis.stats.adaptive_intervals import estimate_rows
from texbias.analysis.stats.seed_allocation import (
    SCORE_NAMES,
    SeedQuestion,
    estimate_answer,
    select_next_cells,
)
from texbias.tracking.results import SweepResults
from texbias.tracking.seed_tags import ADAPTIVE_CELLS_ATTRIBUTE

_RUNS_PER_CELL = (2, 4)
_TOLERANCE = 0.02
_COVERAGE_UNIT = "covered/100"


def _create_question(goal: str, cell_count: int) -> SeedQuestion:
    return SeedQuestion(goal, _TOLERANCE, None, np.zeros(cell_count), np.full(cell_count, 16))


def _allocate_seeds(
    question: SeedQuestion, scores: np.ndarray, budgets: Sequence[int]
) -> Iterator[np.ndarray]:
    """Yield the scores that `--seeds auto` has observed at each of the ascending `budgets`."""
    run_counts, pending_cells = np.ones(scores.shape[1], dtype=int), list[int]()

    def get_observed_scores() -> np.ndarray:
        observed = scores[..., : run_counts.max()]
        return np.where(np.arange(observed.shape[2]) < run_counts[:, None], observed, np.nan)

    for budget in budgets:
        while run_counts.sum() < budget:
            is_available = run_counts < scores.shape[2]
            pending_cells = pending_cells or select_next_cells(
                question, get_observed_scores(), run_counts, is_available
            )
            if not pending_cells:
                break
            run_counts[pending_cells.pop(0)] += 1
        yield get_observed_scores()


def _measure_scenario(name: str, scenario: Scenario, goal: str, repeats: int) -> Iterator[BenchmarkRow]:
    cell_count = scenario.side**2
    question, budgets = _create_question(goal, cell_count), [count * cell_count for count in _RUNS_PER_CELL]
    errors, coverage = defaultdict(list), defaultdict[str, list[bool]](list)
    for repeat in range(repeats):
        sweep = simulate_sweep(scenario, np.random.default_rng([zlib.crc32(name.encode()), repeat]))
        truth = question.select_cells(*sweep.means[:, None])[0]
        for count, scores in zip(
            _RUNS_PER_CELL, _allocate_seeds(question, sweep.scores, budgets), strict=True
        ):
            answers = [
                estimate_answer(question, s).is_selected for s in (scores, sweep.scores[..., : 2 * count])
            ]
            errors[count].append((answers != truth).sum(axis=1))
            for metric, values, true_means in zip(SCORE_NAMES, scores, sweep.means, strict=True):
                means, margins = estimate_rows(values, cell_count).to_numpy().T
                is_covered = np.abs(means - true_means) <= margins
                coverage[f"{metric}, all cells"] += is_covered[np.isfinite(means)].tolist()
                coverage[f"{metric}, selected cells"] += is_covered[answers[0]].tolist()
    for count, pairs in errors.items():
        standard_error = np.diff(pairs).std(ddof=1) / np.sqrt(repeats)
        label = f"{name}, {goal}: {count} against {2 * count} runs a cell (SE {standard_error:.2f})"
        yield make_row(label, "misclassified cells", *np.mean(pairs, axis=0).clip(1e-9))
    for label, values in coverage.items():
        yield make_row(f"{name}, {goal}: {label}", _COVERAGE_UNIT, 100 * np.mean(values))


def _measure_heatmap(repeats: int) -> Iterator[BenchmarkRow]:
    """Simulate every decision, with new exemplars for each sweep. The peer ignores the adaptive choice."""
    cell_count, seed_count, coverage = 16, 15, defaultdict[str, list[list[bool]]](list)
    rates, question = (np.arange(cell_count) + 1) / 100, _create_question("shape_bias", cell_count)
    settings = simulated.make_grid_settings(lr=rates.tolist(), seed=range(seed_count))
    for repeat in range(repeats):
        generator = np.random.default_rng([1, repeat])
        effects, deviations = generator.normal(0, 0.1, cell_count), generator.lognormal(-1.3, 0.3, cell_count)
        logits = generator.normal(effects[:, None], deviations[:, None], (cell_count, seed_count))
        logits += generator.normal(0, 0.12, seed_count)
        truth = np.array(
            list(map(simulated.compute_true_bias, effects, np.hypot(deviations, 0.12), strict=True))
        )
        results = simulated.simulate_sweep(
            settings, lambda r, logits=logits: logits[round(100 * r.lr) - 1, r.seed], seed=repeat, seed_sd=0
        )
        all_scores = results.runs[list(SCORE_NAMES)].to_numpy().T.reshape(2, cell_count, seed_count)
        (scores,) = _allocate_seeds(question, all_scores, [3 * cell_count])
        rows = np.ravel_multi_index(np.nonzero(np.isfinite(scores[0])), (cell_count, seed_count))
        runs, is_selected = results.runs.iloc[rows], estimate_answer(question, scores).is_selected
        is_covered = []
        for adaptive_cell_count in (cell_count, 0):
            runs.attrs[ADAPTIVE_CELLS_ATTRIBUTE] = adaptive_cell_count
            observed = SweepResults(runs, results.trials[rows], results.read_curve)
            cells = heatmap_cells(observed, metrics=["shape_bias"]).cells
            is_covered.append((cells.shape_bias_low <= truth) & (truth <= cells.shape_bias_high))
        coverage["all cells"] += np.transpose(is_covered).tolist()
        coverage["selected cells"] += np.transpose(is_covered)[is_selected].tolist()
    for label, values in coverage.items():
        yield make_row(
            f"heatmap, over seeds and stimuli: {label}", _COVERAGE_UNIT, *100 * np.mean(values, axis=0)
        )


def run_benchmark(only: Sequence[str] | None, repeats: int) -> Iterator[BenchmarkRow]:
    for name, scenario in SCENARIOS.items():
        for goal in ("front", "shape_bias") if not only or name in only else ():
            yield from _measure_scenario(name, scenario, goal, repeats)
    if not only or "heatmap" in only:
        yield from _measure_heatmap(repeats)
