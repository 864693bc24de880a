"""Bootstrap over a benchmark's images. Statistics have the layout that `bootstrap` describes."""

import zlib
from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd

from texbias.analysis.stats.bootstrap import RESAMPLE_COUNT, compute_intervals


def sample_weights(strata: np.ndarray, stream: str) -> np.ndarray:
    """Return how often each unit is drawn within its stratum, as (units, 1 + resamples). Column 0 is 1."""
    generator = np.random.default_rng([2021, zlib.crc32(stream.encode())])
    weights = np.ones((len(strata), 1 + RESAMPLE_COUNT))
    for stratum, count in zip(*np.unique(strata, return_counts=True), strict=True):
        weights[strata == stratum, 1:] = generator.multinomial(
            count, np.full(count, 1 / count), RESAMPLE_COUNT
        ).T
    return weights


def center_resamples(statistic: np.ndarray) -> np.ndarray:
    """Shift each row's resamples so that their mean is its estimate.

    Resampling adds the sampling variance to a squared difference. Over many conditions, that shift is as
    large as the interval's width.
    """
    estimates, resamples = statistic[:, :1], statistic[:, 1:]
    return np.hstack([estimates, resamples - resamples.mean(axis=1, keepdims=True) + estimates])


def iterate_paired_differences(
    names: list[str], statistics: Mapping[str, np.ndarray]
) -> Iterator[tuple[pd.DataFrame, dict[str, np.ndarray]]]:
    """For each row but the last, yield its name beside each later one, and its statistics minus theirs."""
    for index, name in enumerate(names[:-1]):
        labels = pd.DataFrame({"model": name, "minus": names[index + 1 :]})
        yield labels, {key: values[index] - values[index + 1 :] for key, values in statistics.items()}


def join_intervals(labels: pd.DataFrame, statistics: Mapping[str, np.ndarray]) -> pd.DataFrame:
    return pd.concat([labels.reset_index(drop=True), compute_intervals(statistics)], axis=1)
