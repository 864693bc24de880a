"""A sweep's outcome, as a notebook or the interactive interpreter displays it."""

import pandas as pd

from texbias.analysis.stats.cells import MAIN_METRICS, rank_values
from texbias.cli.views.summary import format_status_line
from texbias.measures.metric_names import is_user_metric
from texbias.sweep.driver import SweepOutcome


class DisplayableOutcome(SweepOutcome):
    """Displays a row for each run, with its axes and main metrics. `runs` has every column."""

    def __repr__(self) -> str:
        if self.runs is None:
            return f"{self.plan.name}: a dry run"
        return f"{format_status_line(self.runs)}\n{self._select_table(self.runs)!r}"

    def _repr_html_(self) -> str | None:
        return None if self.runs is None else self._select_table(self.runs)._repr_html_()

    def _select_table(self, runs: pd.DataFrame) -> pd.DataFrame:
        """With `--seeds auto`, return the cells instead, with the answer first."""
        if (cells := self.cells) is None:
            return _select_main_columns(runs)
        cells = cells.sort_values(["selected", "probability"], ascending=False)
        return cells.drop(columns=[*self.plan.cell_fields, "key"])


def _select_main_columns(runs: pd.DataFrame) -> pd.DataFrame:
    axis_fields = [field for fields in runs.attrs["axes"] for field in fields if field in runs]
    fields = [field for field in dict.fromkeys(axis_fields) if runs[field].nunique(dropna=False) > 1]
    # A column can mix numbers with keywords such as "none", which do not compare.
    table = runs.sort_values(fields, key=rank_values)
    return table[[*fields, "status", *MAIN_METRICS, *filter(is_user_metric, runs.columns), "key"]]
