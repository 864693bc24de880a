"""The base class of the analysis results."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar

import pandas as pd

from texbias.analysis.formatting.export import format_columns

MAX_DISPLAY_ROWS = 40


class AnalysisResult(ABC):
    """Tables that `answer.save` writes and draws. A dataclass inherits `__repr__` with `repr=False`."""

    # Set by the package's `__init__`: the renderer imports the subclasses, so they cannot import it.
    html_renderer: ClassVar[Callable[..., str]]

    @property
    @abstractmethod
    def tables(self) -> dict[str, pd.DataFrame]:
        """The figure's data by table name, with the main table first."""

    @property
    def main_table(self) -> pd.DataFrame:
        return next(iter(self.tables.values()))

    @property
    def display_table(self) -> pd.DataFrame:
        """The table that a notebook or a terminal shows."""
        return self.main_table

    def format_table(self) -> pd.DataFrame:
        """Return `display_table` as rounded text, with each interval beside its estimate."""
        return pd.DataFrame(format_columns(self.display_table))

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}\n{self.format_table().to_string(index=False, max_rows=MAX_DISPLAY_ROWS)}"
        )

    def _repr_html_(self) -> str:
        return AnalysisResult.html_renderer(self)
