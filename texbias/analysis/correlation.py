"""The correlation of shape bias with accuracy across recipes (Hermann & Kornblith, Figure 5)."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import betainc

from texbias.analysis.recipes import GroupedRecipes
from texbias.analysis.result import AnalysisResult
from texbias.analysis.stats.bootstrap import RESAMPLE_COUNT, compute_intervals
from texbias.errors import InputError

METRICS = ("shape_bias", "shape_accuracy", "texture_accuracy")
_MIN_POINTS = 5


@dataclass(frozen=True, repr=False)
class CorrelationResult(AnalysisResult):
    recipes: GroupedRecipes
    fits: pd.DataFrame  # a row for each dataset and metric
    bands: pd.DataFrame  # the fitted line, with its interval
    points: pd.DataFrame
    accuracy_metric: str = "val_accuracy"  # the metric on the x axis

    @property
    def tables(self) -> dict[str, pd.DataFrame]:
        return {"fits": self.fits, "bands": self.bands, "points": self.points}


def compute_correlations(recipes: GroupedRecipes, accuracy_metric: str = "val_accuracy") -> CorrelationResult:
    """Fit lines through the unmasked recipes, not the runs, since a recipe's seeds are not independent."""
    cells = recipes.cells
    columns = list(dict.fromkeys(["data", *recipes.fields, "val_accuracy", accuracy_metric, *METRICS]))
    points = cells.loc[~cells.masked & cells.shape_bias.notna(), columns]
    fits, bands = list[pd.DataFrame](), list[pd.DataFrame]()
    for data, rows in points.groupby("data"):
        if rows[accuracy_metric].nunique() >= _MIN_POINTS:
            for metric in METRICS:
                fit, band = fit_line(rows[accuracy_metric].to_numpy(), rows[metric].to_numpy())
                band = band.rename(columns={"val_accuracy": accuracy_metric})
                for parts, part in ((fits, fit), (bands, band)):
                    parts.append(pd.DataFrame({"data": data, "metric": metric, **part}))
    if not fits:
        raise InputError(
            f"A correlation needs {_MIN_POINTS} unmasked recipes of different accuracy on one dataset."
        )
    fit_table, band_table = (pd.concat(parts, ignore_index=True) for parts in (fits, bands))
    return CorrelationResult(recipes, fit_table, band_table, points, accuracy_metric)


def fit_line(x: np.ndarray, y: np.ndarray) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return Pearson's r, the slope and a t-test's p, and the fitted line, with bootstrap intervals."""
    count = len(x)
    indices = np.random.default_rng(2019).integers(count, size=(1 + RESAMPLE_COUNT, count))
    indices[0] = np.arange(count)
    weights = np.stack([np.bincount(row, minlength=count) for row in indices]) / count
    centered_x, centered_y = x - x.mean(), y - y.mean()
    mean_x, mean_y, xx, yy, xy = (
        np.stack([centered_x, centered_y, centered_x**2, centered_y**2, centered_x * centered_y]) @ weights.T
    )
    # A resample that repeats a single point has no variance, and so no line.
    var_x, var_y = (np.where(v > 1e-18, v, np.nan) for v in (xx - mean_x**2, yy - mean_y**2))
    slope = (xy - mean_x * mean_y) / var_x
    r = (slope * np.sqrt(var_x / var_y)).clip(-1, 1)
    grid = np.linspace(x.min(), x.max(), 50)
    lines = y.mean() + mean_y + slope * (grid[:, None] - x.mean() - mean_x)
    fit = compute_intervals({"r": r[None], "slope": slope[None]})
    fit = fit.assign(p=betainc((count - 2) / 2, 0.5, 1 - r[0] ** 2), recipes=count)
    return fit, pd.DataFrame({"val_accuracy": grid}).join(compute_intervals({"fitted": lines}))
