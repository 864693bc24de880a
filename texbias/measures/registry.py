"""Loading, validating and running measures. Importing this module imports no torch.

A measure is `f(context: MeasureContext, **arguments) -> dict[str, float]`. A built-in measure's module may
also define `list_feature_requests` with the same parameters. It validates the inputs, and lists the features
that the measure needs, so that all measures share one pass over the stimuli.
"""

import importlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from texbias.config.components import Component, import_component, unload_edited_modules
from texbias.config.fields import to_list
from texbias.config.measures import BUILTIN_MEASURES, get_builtin_measure, list_user_measure_names
from texbias.errors import InputError
from texbias.measures.context import MeasureContext
from texbias.measures.metric_names import is_builtin_column

if TYPE_CHECKING:
    from torch import Tensor, nn

    from texbias.data.sources.stimuli import Stimuli
    from texbias.measures.extraction import FeatureRequest

# The metrics of each measure, by its spec.
MetricsBySpec = dict[str, dict[str, float]]

# A user's measure is validated on this many stimuli.
_SAMPLE_SIZE = 32


def is_measure_metric(column: str) -> bool:
    return not is_builtin_column(column)


def is_fraction_metric(metric: str) -> bool:
    """Whether a built-in measure's metric is a fraction of the stimuli."""
    measures = BUILTIN_MEASURES.values()
    return any(
        measure.has_fraction_metrics and metric.startswith(measure.metric_prefixes) for measure in measures
    )


def load_user_measures(specs: Sequence[str]) -> None:
    """Import the current code of the users' measures in `specs`, and check their signatures."""
    for name in list_user_measure_names(specs):
        try:
            unload_edited_modules(name)
            import_component(name)
        except InputError as error:
            builtin_names = ", ".join(BUILTIN_MEASURES)
            raise InputError(f"The measure {name} is not built in ({builtin_names}). {error}") from None
    for spec in specs:
        if not get_builtin_measure(spec):
            Component.parse(spec).bind("measure", "context")


def validate_measures(
    specs: str | Sequence[str],
    model: "nn.Module",
    resolution: int,
    stimuli: "Stimuli",
    output_classes: Sequence[str | None] = (),
) -> None:
    """Raise InputError if one of `specs` cannot measure a network like the untrained `model`.

    Users' measures run on a sample of the stimuli, which also stand in for the validation images.
    """
    from texbias.measures.dry_run import create_dry_run_context, sample_stimuli
    from texbias.measures.user_measures import MeasureExecutionError

    load_user_measures(specs := to_list(specs))
    context = create_dry_run_context(model, resolution, stimuli, output_classes)
    _list_feature_requests(specs, context)
    if user_specs := [spec for spec in specs if not get_builtin_measure(spec)]:
        sample = sample_stimuli(stimuli, _SAMPLE_SIZE)
        try:
            run_measures(user_specs, create_dry_run_context(model, resolution, sample, output_classes))
        except MeasureExecutionError as error:
            if isinstance(error.__cause__, NameError | AttributeError | TypeError | ImportError):
                raise
            # The measure may need stimuli that the sample lacks.
            run_measures(user_specs, context)


def run_measures(
    specs: Sequence[str], context: MeasureContext, on_logits: "Callable[[Tensor], None] | None" = None
) -> MetricsBySpec:
    """Compute the measures. Built-in ones are keyed by their name, because their layers are merged.

    If they make a pass over the stimuli, `on_logits` receives the model's output for each batch.
    """
    from texbias.measures.user_measures import call_user_measure

    context, results = replace(context), MetricsBySpec()  # the copy owns the temporary files
    if requests := _list_feature_requests(specs, context):
        with context.model.register_forward_hook(
            lambda _model, _inputs, logits: on_logits and on_logits(logits)
        ):
            context.extract_stimulus_features(requests)
    for measure in _merge_builtin_specs(specs):
        results[str(measure)] = _bind_builtin_function(measure, "compute_metrics")(context)
    for spec in (spec for spec in dict.fromkeys(specs) if not get_builtin_measure(spec)):
        measure = Component.parse(spec)
        metrics = call_user_measure(measure, measure.bind("measure", "context"), context)
        for other_spec, other_metrics in results.items():
            if duplicates := sorted(metrics.keys() & other_metrics):
                raise InputError(f"The measures {other_spec} and {spec} both return {duplicates[0]!r}.")
        results[spec] = metrics
    return results


def _merge_builtin_specs(specs: Iterable[str]) -> list[Component]:
    """Return one Component for the specs that differ only in their layers."""
    layer_lists: dict[Component, list[str]] = {}
    for component in map(Component.parse, filter(get_builtin_measure, specs)):
        name, _, layers = component.name.partition(":")
        layer_lists.setdefault(Component(name, **dict(component.arguments)), []).append(layers)
    return [
        Component(measure, layers=":".join(layers)) if any(layers) else measure
        for measure, layers in layer_lists.items()
    ]


def _bind_builtin_function(measure: Component, function_name: str) -> Callable[[MeasureContext], Any]:
    target = Component(f"texbias.measures.{measure.name}:{function_name}", **dict(measure.arguments))
    return target.bind("measure", "context")


def _list_feature_requests(specs: Iterable[str], context: MeasureContext) -> "list[FeatureRequest]":
    requests = []
    for spec in filter(get_builtin_measure, specs):
        (measure,) = _merge_builtin_specs([spec])
        try:
            _bind_builtin_function(measure, "compute_metrics")
            if hasattr(importlib.import_module(f"texbias.measures.{measure.name}"), "list_feature_requests"):
                requests += _bind_builtin_function(measure, "list_feature_requests")(context)
        except InputError as error:
            raise InputError(f"Cannot measure {spec}. {error}") from None
    return requests
