"""Sweeps that measure how training choices move the shape bias of image networks."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from texbias.analysis.answer import save as save
    from texbias.analysis.classes import compute_class_scores as compute_class_scores
    from texbias.analysis.correlation import compute_correlations as compute_correlations
    from texbias.analysis.curves import aggregate_curves as aggregate_curves
    from texbias.analysis.effects import estimate_effects as estimate_effects
    from texbias.analysis.heatmap import heatmap_cells as heatmap_cells
    from texbias.analysis.recipes import group_recipes as group_recipes
    from texbias.analysis.tradeoff import tradeoff as tradeoff
    from texbias.cli.script import Sweep as Sweep
    from texbias.config.components import Component as Component
    from texbias.config.grid import Range as Range
    from texbias.config.recipe import Recipe as Recipe
    from texbias.errors import InputError as InputError
    from texbias.evaluation import evaluate as evaluate
    from texbias.evaluation.benchmarks import evaluate_benchmark as evaluate_benchmark
    from texbias.evaluation.run_resolver import load_model as load_model
    from texbias.measures.context import MeasureContext as MeasureContext
    from texbias.models.classifier import Classifier as Classifier
    from texbias.tracking.details import read_results as read_results
    from texbias.tracking.table import read_runs as read_runs
    from texbias.training.objectives.base import Objective as Objective

    __version__: str
else:
    # Each name is imported on first use: most need torch, pandas or MLflow, which take seconds to import.
    # A name must differ from every submodule's, such as `similarity`, because importing that would rebind it.
    _MODULE_BY_NAME = {
        "Classifier": "models.classifier",
        "Component": "config.components",
        "InputError": "errors",
        "MeasureContext": "measures.context",
        "Objective": "training.objectives.base",
        "Range": "config.grid",
        "Recipe": "config.recipe",
        "Sweep": "cli.script",
        "aggregate_curves": "analysis.curves",
        "compute_class_scores": "analysis.classes",
        "compute_correlations": "analysis.correlation",
        "estimate_effects": "analysis.effects",
        "evaluate": "evaluation",
        "evaluate_benchmark": "evaluation.benchmarks",
        "group_recipes": "analysis.recipes",
        "heatmap_cells": "analysis.heatmap",
        "load_model": "evaluation.run_resolver",
        "read_results": "tracking.details",
        "read_runs": "tracking.table",
        "save": "analysis.answer",
        "tradeoff": "analysis.tradeoff",
    }
    __all__ = list(_MODULE_BY_NAME)

    def __getattr__(name: str) -> Any:
        if name in _MODULE_BY_NAME:
            return getattr(importlib.import_module(f"texbias.{_MODULE_BY_NAME[name]}"), name)
        if name == "__version__":
            from importlib import metadata

            try:
                return metadata.version("texbias")
            except metadata.PackageNotFoundError:  # a checkout that is not installed
                return "0+unknown"
        raise AttributeError(f"module 'texbias' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*globals(), *__all__, "__version__"]
