"""The similarity of two networks' layers, as an analysis result."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from texbias.analysis.result import AnalysisResult


@dataclass(frozen=True)
class CKAPanel:
    model_a: str
    model_b: str
    a_layers: list[str]
    b_layers: list[str]
    cka: np.ndarray  # shape: (len(a_layers), len(b_layers))


@dataclass(frozen=True, repr=False)
class SimilarityResult(AnalysisResult):
    panels: list[CKAPanel]
    image_count: int
    image_description: str
    demo: bool = False

    @property
    def table(self) -> pd.DataFrame:
        rows = [
            (panel.model_a, panel.a_layers[a], panel.model_b, panel.b_layers[b], value)
            for panel in self.panels
            for (a, b), value in np.ndenumerate(panel.cka)
        ]
        return pd.DataFrame(rows, columns=["model_a", "layer_a", "model_b", "layer_b", "cka"])

    @property
    def tables(self) -> dict[str, pd.DataFrame]:
        return {"cka": self.table}
