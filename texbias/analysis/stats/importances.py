"""The importance of each axis for each metric, by Optuna's fANOVA."""

import warnings
from collections.abc import Sequence

import numpy as np
import optuna
import pandas as pd
from optuna.distributions import FloatDistribution
from sklearn.ensemble import RandomForestRegressor

from texbias.analysis.stats.arguments import drop_unset_arguments
from texbias.analysis.stats.cells import is_numeric_column, rank_values

IMPORTANCE_COLUMNS = ["importance", "explained", "spread"]
MAX_LEVELS = 8

_MIN_RUNS, _MAX_RUNS = 8, 500
_TREE_COUNT, _MAX_DEPTH = 16, 6


def compute_importances(runs: pd.DataFrame, fields: Sequence[str], metric: str) -> pd.DataFrame:
    """Return a row for each field.

    `importance` is Optuna's fANOVA share, which sums to 1 even if the metric is pure noise. `explained` is
    that times a random forest's out-of-bag R², so it is near 0 for noise. `spread` is the range of the
    metric's means over the field's values.
    """
    runs = runs[runs[metric].notna()]
    table = pd.DataFrame(np.nan, pd.Index(fields, name="field"), IMPORTANCE_COLUMNS)
    if runs.empty:
        return table
    levels = pd.DataFrame({field: _compute_levels(runs[field]) for field in fields})
    table["spread"] = [np.ptp(runs[metric].groupby(levels[field]).mean().to_numpy()) for field in fields]
    if len(runs) < _MIN_RUNS or not (table.spread > 1e-12).any():
        return table
    levels = levels.sample(min(len(levels), _MAX_RUNS), random_state=0)
    values = runs[metric][levels.index]

    # Each level gets an equal part of the space, whatever the field's scale.
    space = {field: FloatDistribution(-0.5, levels[field].max() + 0.5) for field in fields}
    storage = optuna.storages.InMemoryStorage()
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(storage=storage, sampler=optuna.samplers.RandomSampler())
    optuna.logging.set_verbosity(verbosity)
    study.add_trials(
        optuna.trial.create_trial(params=params, distributions=dict(space), value=value)
        for params, value in zip(levels.astype(float).to_dict("records"), values, strict=True)
    )
    evaluator = optuna.importance.FanovaImportanceEvaluator(n_trees=_TREE_COUNT, max_depth=_MAX_DEPTH, seed=0)
    table["importance"] = pd.Series(optuna.importance.get_param_importances(study, evaluator=evaluator))
    forest = RandomForestRegressor(3 * _TREE_COUNT, max_depth=_MAX_DEPTH, oob_score=True, random_state=0)
    with warnings.catch_warnings(
        action="ignore", category=UserWarning
    ):  # about runs with no out-of-bag prediction
        table["explained"] = table.importance * max(0, forest.fit(levels.to_numpy(), values).oob_score_)
    return table


def _compute_levels(values: pd.Series) -> pd.Series:
    """Return each value's rank, or the index of its quantile if a numeric field has many values."""
    set_values = drop_unset_arguments(values)
    if not is_numeric_column(set_values) or (count := set_values.nunique()) <= MAX_LEVELS:
        return rank_values(values)
    return (rank_values(set_values) * MAX_LEVELS // count).reindex(values.index, fill_value=MAX_LEVELS)
