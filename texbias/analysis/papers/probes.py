"""The accuracy of decoding shape and texture from each layer (Hermann & Kornblith, Figure 4)."""

import re
from dataclasses import dataclass

import pandas as pd

from texbias.analysis.papers.published import PublishedValues, compute_recipe_means, merge_published
from texbias.analysis.result import AnalysisResult
from texbias.analysis.stats.cells import describe_outdated_runs
from texbias.errors import InputError

METRICS = ["probe_shape_accuracy", "probe_texture_accuracy"]

# From the input to the output. Layers with other names come before these.
_LAST_LAYERS = ["pre-pool", "pool3", "fc6", "fc7", "post-pool", "features"]


@dataclass(frozen=True, repr=False)
class ProbeSummary(AnalysisResult):
    name: str
    demo: bool
    fields: list[str]  # the fields that distinguish the networks
    table: pd.DataFrame  # a row for each network and layer, including those that only the paper has
    outdated_note: str = ""

    @property
    def tables(self) -> dict[str, pd.DataFrame]:
        return {"probes": self.table}


def summarise_probes(runs: pd.DataFrame, published: PublishedValues) -> ProbeSummary:
    """`published` is keyed by (arch, layer). Each `_sd` is over the probes' splits, averaged over seeds."""
    name, demo, prefix = runs.attrs["name"], runs.attrs["demo"], f"{METRICS[0]}/"
    layers = [column.removeprefix(prefix) for column in runs if column.startswith(prefix)]
    parts = []
    for layer in sorted(layers, key=_get_depth_key):
        accuracies = {metric: runs[f"{metric}/{layer}"] for metric in METRICS}
        deviations = {f"{m}_splits": runs[f"{m.removesuffix('accuracy')}sd/{layer}"] for m in METRICS}
        parts.append(runs.assign(layer=layer, **accuracies, **deviations).dropna(subset=METRICS))
    if not parts:
        raise InputError(f"No run of {name} has been probed yet. Run the sweep with --measure probes.")
    # One table for all layers, so that each layer has the same columns for the varying fields.
    layer_runs = pd.concat(parts, ignore_index=True)
    columns = [metric + suffix for metric in METRICS for suffix in ("", "_splits")]
    table = compute_recipe_means(layer_runs, ["arch", "layer"], columns)
    for metric in METRICS:
        table[f"{metric}_sd"] = table.pop(f"{metric}_splits")
        del table[f"{metric}_splits_sd"]
    fields = table.columns[: table.columns.get_loc("runs")].drop("layer").tolist()
    layer_indices = {layer: index for index, layer in enumerate(layer_runs.layer.unique())}
    network_indices = table.groupby(fields, sort=False).ngroup()
    table = table.loc[
        (network_indices * len(layer_indices) + table.layer.map(layer_indices)).sort_values().index
    ]
    table = merge_published(table, ["arch", "layer"], METRICS, published, demo)
    return ProbeSummary(name, demo, fields, table, describe_outdated_runs(runs))


def _get_depth_key(layer: str) -> tuple[int, str]:
    index = _LAST_LAYERS.index(layer) if layer in _LAST_LAYERS else -1
    return index, re.sub(r"\d+", lambda digits: digits[0].zfill(6), layer)
