"""Which axes have an established effect, which do not, and how many more seeds would decide the rest."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from texbias.analysis.formatting.labels import format_estimate, format_value_labels
from texbias.analysis.recipes import GroupedRecipes
from texbias.analysis.stats.cells import find_varying_fields, get_group_keys, rank_values, sort_unique
from texbias.analysis.stats.variance import MetricSamples, collect_samples, compute_margins
from texbias.config.fields import is_field

METRIC_LABELS = {"shape_bias": "shape bias", "val_accuracy": "accuracy"}
VERDICTS = ("established", "negligible", "not established")

# An effect whose whole interval is closer to zero than this is negligible.
NEGLIGIBLE_EFFECT = 0.01
POWER = 0.8

_ADDED_SEED_COUNTS = np.unique(np.geomspace(1, 10**4, 150).round().astype(int))


@dataclass(frozen=True)
class Findings:
    effects: pd.DataFrame  # a row for each metric and each field that has paired recipes
    noise: pd.DataFrame  # a row for each metric: the standard deviation of one run, by source
    unpaired_fields: list[str]

    def describe_effects(self) -> list[str]:
        sentences = list(map(_describe_effect, self.effects.to_dict("records")))
        if self.unpaired_fields:
            sentences.append(
                f"Not tested: {', '.join(self.unpaired_fields)}. No two unmasked recipes with a common seed "
                "differ in only that field. `texbias effects` estimates it by regression."
            )
        return sentences

    def describe_noise(self) -> list[str]:
        sentences = []
        for metric, seed_sd, stimulus_sd in self.noise.itertuples(index=False):
            if math.isnan(seed_sd):
                continue
            sentence = f"Noise: one run's {METRIC_LABELS[metric]} has a standard deviation of "
            sentence += f"{100 * seed_sd:.1f} points between seeds"
            if stimulus_sd > 0:
                share = stimulus_sd**2 / (seed_sd**2 + stimulus_sd**2)
                sentence += (
                    f", and of {100 * stimulus_sd:.1f} between sets of stimuli ({share:.0%} of the variance)."
                    " More seeds reduce only the first part, and pairing cancels much of the second"
                )
            sentences.append(f"{sentence}.")
        return sentences


def compute_findings(recipes: GroupedRecipes) -> Findings:
    """Test the strongest contrast of each field, over the unmasked recipes that differ in nothing else.

    The intervals are corrected for every pair of values of every field, since the contrast is selected.
    """
    is_unmasked = ~recipes.cells.masked.to_numpy()[recipes.runs.recipe]
    runs = recipes.runs[is_unmasked]
    samples = collect_samples(runs, runs.recipe, METRIC_LABELS, recipes.trials[is_unmasked])
    cells = recipes.cells[~recipes.cells.masked]
    rows, fields = [], list(filter(is_field, recipes.fields))
    for field in fields:
        other_fields = find_varying_fields(recipes.runs, [field])
        groups = runs.groupby(get_group_keys(runs, other_fields), dropna=False).ngroup()
        # A row for each setting of the other fields, and a column for each value of this one.
        layout = pd.DataFrame(
            {"group": groups.groupby(runs.recipe).first(), "level": rank_values(cells[field])}
        )
        layout = layout.reset_index(names="cell").drop_duplicates(["group", "level"])
        if not layout.group.duplicated().any():
            continue
        cell_indices = layout.pivot(index="group", columns="level", values="cell")
        labels = format_value_labels(sort_unique(cells[field]))
        tail_count = len(labels) * (len(labels) - 1) * len(fields) * len(samples)
        for metric, sample in samples.items():
            first, second = _select_contrast(cell_indices, cells[metric])
            if effect := _estimate_effect(sample, cell_indices[[first, second]].dropna(), tail_count):
                names = {"metric": metric, "field": field, "first": labels[first], "second": labels[second]}
                rows.append(names | effect)
    rows.sort(key=lambda row: (VERDICTS.index(row["verdict"]), row["metric"]))
    variances = {name: sample.estimate_cells() for name, sample in samples.items()}
    noise = pd.DataFrame(
        [
            (metric, table.seed_variance.median() ** 0.5, table.stimulus_variance.median() ** 0.5)
            for metric, table in variances.items()
        ],
        columns=["metric", "seed_sd", "stimulus_sd"],
    )
    tested_fields = {row["field"] for row in rows}
    return Findings(pd.DataFrame(rows), noise, [field for field in fields if field not in tested_fields])


def _select_contrast(cell_indices: pd.DataFrame, means: pd.Series) -> tuple[int, int]:
    """Return the two columns whose mean difference is greatest, relative to the error of that many pairs."""
    values = np.stack([means.reindex(cell_indices[level]).to_numpy() for level in cell_indices], axis=1)
    is_present = np.isfinite(values).astype(float)
    sums, pair_counts = np.nan_to_num(values).T @ is_present, is_present.T @ is_present
    scores = np.abs(sums - sums.T) / np.sqrt(pair_counts.clip(1))
    scores[(pair_counts == 0) | ~np.tri(len(scores), k=-1, dtype=bool)] = -1
    first, second = np.unravel_index(scores.argmax(), scores.shape)
    return int(first), int(second)


def _estimate_effect(sample: MetricSamples, pairs: pd.DataFrame, tail_count: int) -> dict[str, Any]:
    estimates = sample.estimate_mean_difference(*pairs.to_numpy(dtype=int).T)
    if estimates.empty:
        return {}
    estimate, margin = estimates.iloc[0], compute_margins(estimates, tail_count).iloc[0]
    size, verdict, more_seeds = abs(estimate["mean"]), "not established", math.nan
    if math.isnan(estimate.seed_variance):
        margin = math.nan  # seeds differ by several points, so an interval without them decides nothing
    elif size > margin:
        verdict = "established"
    elif size + margin < NEGLIGIBLE_EFFECT:
        verdict = "negligible"
    else:
        more_seeds = _count_more_seeds(sample, estimate, max(size, NEGLIGIBLE_EFFECT), tail_count)
    return {
        "verdict": verdict,
        "difference": estimate["mean"],
        "difference_low": estimate["mean"] - margin,
        "difference_high": estimate["mean"] + margin,
        "pairs": int(estimate.pairs),
        "seeds": int(estimate.seeds),
        "seed_error": math.sqrt(estimate.seed_variance / estimate.seeds),
        "stimulus_error": math.sqrt(estimate.stimulus_variance),
        "more_seeds": more_seeds,
    }


def _count_more_seeds(sample: MetricSamples, estimate: pd.Series, size: float, tail_count: int) -> float:
    """More seeds also add degrees of freedom, which shrinks the margin of a small sweep several times."""
    projected = sample.project_estimate(estimate, int(estimate.seeds) + _ADDED_SEED_COUNTS)
    power_margins = stdtrit(projected.degrees_of_freedom, POWER) * projected.standard_error
    is_detected = (compute_margins(projected, tail_count) + power_margins <= size).to_numpy()
    if is_detected.any():
        return float(_ADDED_SEED_COUNTS[is_detected.argmax()])
    # The stimulus variance of one seed includes that run's own noise, which more seeds do reduce.
    return math.inf if estimate.seeds > 1 else math.nan


def _describe_effect(row: dict[str, Any]) -> str:
    estimate = format_estimate(row["difference"], row["difference_low"], row["difference_high"], percent=True)
    sentence = (
        f"{row['verdict'].capitalize()}: {row['field']}={row['first']} against {row['second']} changes "
        f"{METRIC_LABELS[row['metric']]} by {estimate} points."
    )
    if row["verdict"] != "not established":
        return sentence
    size = f"{100 * max(abs(row['difference']), NEGLIGIBLE_EFFECT):.1f} points"
    if math.isnan(row["more_seeds"]):
        return f"{sentence} A test needs a second seed."
    if math.isinf(row["more_seeds"]):
        return f"{sentence} The stimuli's estimated variance hides an effect of {size} at any seed count."
    seeds = f"{row['more_seeds']:,.0f} more seed{'s' * (row['more_seeds'] > 1)}"
    return f"{sentence} About {seeds} for each recipe would detect an effect of {size}."
