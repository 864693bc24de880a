"""The function that draws each type of result."""

import pkgutil
from collections.abc import Callable
from typing import Any

from matplotlib.figure import Figure

# By name, because importing every analysis and its statistics libraries takes over a second.
_DRAW_FUNCTIONS = {
    "AxisEffects": "effects_figure:draw_effects",
    "BenchmarkScores": "benchmark_figures:draw_benchmark_scores",
    "ClassScores": "classes_figure:draw_class_scores",
    "CorrelationResult": "correlation_figure:draw_correlations",
    "DistortionCurves": "benchmark_figures:draw_distortion_curves",
    "EvaluationResult": "observers_figure:draw_evaluation",
    "GroupedRecipes": "recipes_figure:draw_recipes",
    "Heatmap": "heatmap_figure:draw_heatmap",
    "HumanBenchmarkResult": "benchmark_figures:draw_ranking",
    "InterventionEffects": "interventions_figure:draw_interventions",
    "LearningResult": "learning_figure:draw_learning",
    "ProbeSummary": "probes_figure:draw_probes",
    "SimilarityResult": "cka_figure:draw_similarity",
    "Tradeoff": "tradeoff_figure:draw_tradeoff",
    "TrainingCurves": "curves_figure:draw_curves",
}


def import_draw_function(result_type: type) -> Callable[[Any], Figure]:
    return pkgutil.resolve_name(f"{__package__}.{_DRAW_FUNCTIONS[result_type.__name__]}")
