"""The metric that a search maximises beside accuracy."""

from typing import TYPE_CHECKING

from texbias.config.measures import SUPPRESSION_METRICS
from texbias.errors import InputError, suggest_names

if TYPE_CHECKING:
    from texbias.planning.plan import SweepPlan

DEFAULT_SEARCH_METRIC = "shape_bias"


def resolve_search_metric(plan: SweepPlan, has_auto_seeds: bool) -> str:
    """Return `--maximise`, which every run of `plan` must log. Otherwise every trial would be infeasible."""
    metric = plan.options.maximise or DEFAULT_SEARCH_METRIC
    if metric == DEFAULT_SEARCH_METRIC:
        return metric
    if not plan.grid.ranges:
        raise InputError("--maximise is for a search, which has a range such as lr=0.01..1.")
    if has_auto_seeds:
        raise InputError("--seeds auto confirms shape bias, and not --maximise. Add --seeds fixed.")
    for output_classes in {tuple(job.problem.head.output_objects) for job in plan.grid_jobs}:
        names = [DEFAULT_SEARCH_METRIC, "shape_accuracy", "texture_accuracy"]
        names += SUPPRESSION_METRICS if plan.options.suppression else ()
        if data := plan.human_data:
            from texbias.measures.human import get_metric_prefix  # imports torch
            from texbias.measures.human_scores import SCORE_NAMES

            prefix = get_metric_prefix(data.people, output_classes)
            suffixes = ["", *(f"/{dataset}" for dataset in data.people)]
            scores = [name for name in SCORE_NAMES if name != "accuracy_difference"]  # which is a distance
            names += [prefix + name + suffix for name in scores for suffix in suffixes]
        if metric not in names:
            needs_measure = "human_" in metric and not plan.human_data
            advice = " Add --measure human." if needs_measure else suggest_names(metric, names)
            raise InputError(f"This search cannot maximise {metric!r}.{advice}")
    return metric
