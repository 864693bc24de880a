"""The results of one or more sweeps. This module does not import MLflow, so any source can supply them."""

from collections.abc import Callable
from dataclasses import dataclass

import pandas as pd

from texbias.measures.trials import TrialMatrix
from texbias.storage.result import MetricCurve


@dataclass(frozen=True)
class SweepResults:
    runs: pd.DataFrame  # as from `read_runs`, with a `sweep` column
    trials: TrialMatrix  # a row for each finished run, in the table's order
    read_curve: Callable[[int], MetricCurve]  # reads the evaluations of the run in that row
