"""Scoring models and people on the cue-conflict stimuli, as `texbias eval` does."""

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from texbias.analysis.observers import EvaluationResult, score_observers
from texbias.analysis.people import read_human_observers
from texbias.config.components import Component
from texbias.config.fields import to_list
from texbias.config.measures import get_builtin_measure, parse_measure
from texbias.data.sources.fetch import resolve_stimuli_directory
from texbias.data.sources.observers import Observer
from texbias.errors import InputError
from texbias.evaluation.model_resolver import (
    CheckpointOptions,
    NamedClassifier,
    is_decisions_file,
    resolve_model,
)
from texbias.evaluation.run_resolver import load_model
from texbias.io.paths import resolve_output_directory
from texbias.measures.decisions import validate_mapping
from texbias.measures.registry import load_user_measures

if TYPE_CHECKING:
    from texbias.evaluation.classifier_evaluator import ClassifierEvaluator

__all__ = ["evaluate", "load_model"]


def evaluate(
    models: Any,
    stimuli: str | Path | None = None,
    mapping: str = "sum",
    data: str | Path | None = None,
    people: Sequence[str | Path] = (),
    checkpoint: CheckpointOptions | None = None,
    out: str | Path | None = None,
    measures: Any = (),
    pairs: str | Path | None = None,
    stimulus_layout: Any = None,
    layout: Any = None,
) -> EvaluationResult:
    """Score one model, a list of models, or a dict of models by name.

    A model is a name or file that `texbias eval` accepts, a `torch.nn.Module`, a `Classifier` or the result
    of `load_model`. With `data`, networks also get their validation accuracy and cue-suppression scores.
    `pairs` is a stylized dataset for the measure `dimensionality`. Each of `measures`, `stimulus_layout` and
    `layout` is text, a Component or a function. Files of decisions are scored without importing torch.
    """
    validate_mapping(mapping)
    specs = [parse_measure(measure) for measure in to_list(measures)]
    if pairs and not any(
        builtin is None or builtin.uses_pairs for builtin in map(get_builtin_measure, specs)
    ):
        raise InputError("--pairs requires a measure that uses it, such as --measure dimensionality.")
    if layout is not None and not data:
        raise InputError("--layout requires --data. For the layout of the stimuli, use --stimulus-layout.")
    stimulus_layout, layout = (value and Component.parse(value) for value in (stimulus_layout, layout))
    human_observers, named_models = read_human_observers(people), list_named_models(models)
    if specs and all(is_decisions_file(model) for _, model in named_models):
        raise InputError("--measure requires a network, and all the models are files of decisions.")
    load_user_measures(specs)
    # Resolve every name before scoring the first network, which can take minutes.
    checkpoint, output_directory = checkpoint or CheckpointOptions(), resolve_output_directory(out)
    checkpoint = checkpoint.with_readout_data(data, layout)
    groups = [
        resolve_model(model, name, checkpoint, output_directory, not specs) for name, model in named_models
    ]

    @cache
    def get_evaluator() -> "ClassifierEvaluator":
        from texbias.data.sources.layouts import open_source
        from texbias.data.sources.stimuli import find_stimuli
        from texbias.evaluation.classifier_evaluator import ClassifierEvaluator
        from texbias.measures.human import load_measure_data

        human_data = load_measure_data(specs, cache_directory := output_directory / "cache")
        return ClassifierEvaluator(
            find_stimuli(resolve_stimuli_directory(stimuli), layout=stimulus_layout),
            open_source(Path(data).expanduser(), validation_only=True, layout=layout) if data else None,
            mapping,
            specs,
            Path(pairs).expanduser() if pairs else None,
            human_data.stage(cache_directory) if human_data else None,
        )

    observers, extra_columns = list[Observer](), list[dict[str, Any]]()
    for model in (model for group in groups for model in group):
        if isinstance(model, Observer):
            observer, columns = model, dict[str, Any]()
        else:
            observer, columns = _score_network(model, get_evaluator(), mapping)
        if (observer.name, observer.session) in {(other.name, other.session) for other in observers}:
            raise InputError(f"Two models have the name {observer.name}. Each model needs a unique name.")
        observers.append(observer)
        extra_columns.append(columns)
    return score_observers(observers, extra_columns, human_observers)


def list_named_models(models: Any) -> list[tuple[str | None, Any]]:
    if not isinstance(models, Mapping | list | tuple):
        return [(None, models)]
    if not models:
        raise InputError("`models` is empty. Give at least one model.")
    return list(models.items()) if isinstance(models, Mapping) else [(None, model) for model in models]


def _score_network(
    model: NamedClassifier, evaluator: "ClassifierEvaluator", mapping: str
) -> tuple[Observer, dict[str, Any]]:
    try:
        decisions, scores = evaluator.score_classifier(model.classifier)
    except InputError as error:
        raise InputError(f"{model.name}: {error}") from error.__cause__
    columns = {"mapping": mapping if decisions else None, "resolution": model.classifier.resolution, **scores}
    columns |= model.classifier.details
    if model.weights_name:
        columns["weights"] = model.weights_name
    return Observer(model.name, decisions), columns
