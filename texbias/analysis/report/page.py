"""Renders a sweep's report as one self-contained HTML page."""

import base64
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import resources
from typing import Any

import jinja2
import pandas as pd
from markupsafe import Markup, escape

from texbias.analysis.answer import render_figure
from texbias.analysis.classes import compute_class_scores
from texbias.analysis.correlation import compute_correlations
from texbias.analysis.curves import aggregate_curves
from texbias.analysis.effects import estimate_effects
from texbias.analysis.findings import compute_findings
from texbias.analysis.formatting.export import format_columns, format_csv
from texbias.analysis.formatting.labels import DEMO_WARNING
from texbias.analysis.heatmap import Heatmap, heatmap_cells
from texbias.analysis.papers.published import compute_recipe_means
from texbias.analysis.recipes import NO_BIAS_MESSAGE, GroupedRecipes
from texbias.analysis.report.methods import describe_training, describe_values, find_notable_fields
from texbias.analysis.result import AnalysisResult
from texbias.analysis.stats.bootstrap import RESAMPLE_COUNT
from texbias.analysis.stats.cells import MAIN_METRICS, find_varying_fields, list_metric_names
from texbias.analysis.tradeoff import Tradeoff, tradeoff
from texbias.config.measures import SUPPRESSION_METRICS
from texbias.data.sources.fetch import GEIRHOS_FINGERPRINT
from texbias.errors import InputError
from texbias.storage.result import CUE_CONFLICT_METRICS
from texbias.tracking.results import SweepResults

_DPI, _MAX_PIXELS = 130, 2400
_MAX_HEATMAP_ROWS = 4
_PROTOCOL_COLUMNS = ("protocol", "mapping", "classes", "precision", "device")


@dataclass(frozen=True)
class Report:
    html: str = field(repr=False)
    summary_sentences: list[str]
    tradeoff: Tradeoff | None  # None for runs that have no shape bias

    def _repr_html_(self) -> str:
        # The frame keeps the page's styles and script out of the notebook.
        frame = Markup(
            '<iframe sandbox="allow-scripts allow-downloads" width="100%" height="800" srcdoc="{}">'
        )
        return f"{frame.format(self.html)}</iframe>"

    @property
    def front_run_ids(self) -> list[str]:
        """The ids of the runs on the Pareto front."""
        if not self.tradeoff:
            return []
        runs = self.tradeoff.recipes.runs
        return runs.run_id[self.tradeoff.table.front.to_numpy()[runs.recipe]].tolist()

    @property
    def metrics(self) -> dict[str, float]:
        """The selection's metrics, with prefixes for MLflow. Empty unless there is exactly one selection."""
        if not self.tradeoff or len(self.tradeoff.selections) != 1:
            return {}
        (selection,) = self.tradeoff.selections
        groups = {"pick": selection.recipe_index, "most_accurate": selection.most_accurate_index}
        table = self.tradeoff.table
        return {
            f"{group}/{name}": table.at[row, name] for group, row in groups.items() for name in MAIN_METRICS
        }


def build_report(recipes: GroupedRecipes, within: float = 0.01, min_accuracy: float | None = None) -> Report:
    """Render the page. A figure that cannot be drawn for this sweep is replaced by the reason."""
    all_runs, runs = recipes.all_runs, recipes.runs
    figures = {
        "heatmap": _render_section(lambda: _build_heatmap(recipes, min_accuracy)),
        "curves": _render_section(lambda: aggregate_curves(recipes)),
    }
    finding_sentences, noise_sentences, finding_table = [], [], None
    if tradeoff_result := tradeoff(recipes, within=within) if recipes.has_bias else None:
        figures |= {
            "tradeoff": _render_section(lambda: tradeoff_result),
            "effects": _render_section(lambda: estimate_effects(recipes), with_table=True),
            "correlation": _render_section(lambda: compute_correlations(recipes)),
            "classes": _render_section(lambda: compute_class_scores(recipes)),
        }
        findings = compute_findings(recipes)
        finding_sentences, noise_sentences = findings.describe_effects(), findings.describe_noise()
        finding_table = None if findings.effects.empty else _encode_csv(findings.effects)
        suppression_metrics = [name for name in SUPPRESSION_METRICS if name in tradeoff_result.table]
        metrics = [*MAIN_METRICS, "shape_hits", "texture_hits", *suppression_metrics]
        sentences, summary = tradeoff_result.describe_selections(), tradeoff_result.front_table
    else:
        excluded = (*CUE_CONFLICT_METRICS, "images_per_second", "seconds")
        metrics = [name for name in list_metric_names(runs) if name in runs and name not in excluded]
        metrics = [name for name in metrics if runs[name].notna().any()]
        sentences, summary = [NO_BIAS_MESSAGE], compute_recipe_means(runs, recipes.fields, metrics)
    run_table = all_runs[[*find_varying_fields(all_runs), "seed", "status", *metrics, "key"]]
    run_table = run_table.assign(key=run_table.key.str[:8])
    run_table.loc[run_table.status != "finished", metrics] = float("nan")
    fields = find_notable_fields(runs)
    recipe_columns = [
        *fields,
        *_PROTOCOL_COLUMNS,
        "data_fingerprint",
        "stimuli_fingerprint",
        "stimuli_scored",
    ]

    template = (resources.files(__package__) / "report.html.jinja").read_text("utf-8")
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    html = environment.from_string(template).render(
        name=recipes.name,
        warning=DEMO_WARNING if recipes.demo else "",
        outdated_note=recipes.outdated_note,
        statuses=", ".join(f"{n:,} {status}" for status, n in all_runs.status.value_counts().items()),
        findings=finding_sentences,
        findings_csv=finding_table,
        noise=noise_sentences,
        sentences=sentences,
        has_bias=recipes.has_bias,
        mask_note=recipes.mask_note,
        figures=figures,
        summary=_format_table(summary),
        runs=_format_table(run_table),
        runs_csv=_encode_csv(all_runs),
        recipe={name: describe_values(runs[name]) for name in recipe_columns if runs[name].notna().any()},
        training=describe_training(runs, fields),
        scored=describe_values(runs.stimuli_scored[runs.stimuli_scored > 0]),
        geirhos=(runs.stimuli_fingerprint == GEIRHOS_FINGERPRINT).all(),
        seeds=describe_values(recipes.cells.finished),
        adaptive_seeds=recipes.has_adaptive_seeds,
        one_seed=recipes.cells.finished.max() == 1,
        resamples=f"{RESAMPLE_COUNT:,}",
    )
    return Report(html, [*finding_sentences, *noise_sentences, *sentences], tradeoff_result)


def _build_heatmap(recipes: GroupedRecipes, min_accuracy: float | None) -> Heatmap:
    runs = pd.concat(
        [recipes.runs[recipes.all_runs.columns], recipes.all_runs[recipes.all_runs.status != "finished"]],
        ignore_index=True,
    )
    runs.attrs = recipes.all_runs.attrs
    results = SweepResults(runs, recipes.trials, recipes.read_curve)
    heatmap = heatmap_cells(results, metrics=recipes.main_metrics, min_accuracy=min_accuracy)
    cells = heatmap.cells
    if (cells.state == "missing").mean() > 0.75:
        raise InputError("The recipes do not form a grid.")
    row_count = len(cells[heatmap.panel_fields].drop_duplicates()) if heatmap.panel_fields else 1
    if row_count > _MAX_HEATMAP_ROWS:
        raise InputError(
            f"It has {row_count} rows of panels: draw it with `texbias heatmap`, or use --where."
        )
    return heatmap


def _render_section(compute: Callable[[], AnalysisResult], with_table: bool = False) -> dict[str, Any]:
    try:
        result = compute()
    except InputError as error:
        return {"reason": str(error)}
    return {
        "reason": "",
        "image": base64.b64encode(render_figure(result, "png", _DPI, _MAX_PIXELS)).decode(),
        "numbers": {name: _encode_csv(table) for name, table in result.tables.items()},
        "table": _format_table(next(iter(result.tables.values()))) if with_table else None,
    }


def _encode_csv(table: pd.DataFrame) -> str:
    return base64.b64encode(format_csv(table).encode()).decode()


def _format_table(table: pd.DataFrame) -> dict[str, Any]:
    columns = format_columns(table)
    rows = [Markup("<td>".join(map(escape, row))) for row in zip(*columns.values(), strict=True)]
    return {"header": list(columns), "rows": rows}
