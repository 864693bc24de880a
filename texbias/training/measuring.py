"""Adding the requested measures to a finished run's result."""

import json
import math
from collections.abc import Iterator
from functools import cache

import numpy as np

from texbias.config.components import compute_code_fingerprint
from texbias.config.measures import (
    MEASURES_TAG,
    METRIC_NAMES_TAG,
    OOD_FINGERPRINT_TAG,
    SUPPRESSION_METRICS,
    MeasureRequest,
    get_builtin_measure,
    is_human_measure,
)
from texbias.data.loading.store import PixelFile
from texbias.errors import InputError
from texbias.measures.registry import MetricsBySpec
from texbias.measures.tasks import compute_auroc
from texbias.training.scorer import Scorer


def compute_missing_measures(
    request: MeasureRequest,
    scorer: Scorer,
    ood_images: PixelFile | None,
    metrics: dict[str, float],
    environment: dict[str, str],
) -> Iterator[bool]:
    """Add the measures of `request` that are missing to `metrics`, and record them in `environment`."""
    request = request.get_missing_measures("finished", metrics, environment)
    pipeline, val_labels = scorer.create_pipeline(scorer.head.output_objects), scorer.validation.labels
    if request.ood_fingerprint and ood_images:
        metrics["ood_auroc"], environment[OOD_FINGERPRINT_TAG] = math.nan, request.ood_fingerprint
        if scorer.head.output_names:
            val_logits = yield from pipeline.compute_outputs(scorer.val_crops)
            ood_logits = yield from pipeline.compute_outputs(scorer.create_crops(ood_images))
            metrics["ood_auroc"] = compute_auroc(val_logits.amax(1).numpy(), ood_logits.amax(1).numpy())
    if request.suppression:
        scores = dict.fromkeys(SUPPRESSION_METRICS, math.nan)
        if np.isin(val_labels, pipeline.classes).any():
            scores = pipeline.score_suppression(scorer.val_crops, val_labels)
        metrics |= {name: scores[name] for name in SUPPRESSION_METRICS}
    if request.measure_specs:
        for name, fingerprint in request.code_fingerprints:
            _verify_code_fingerprint(name, fingerprint)
        results = pipeline.compute_measures(
            request.measure_specs, scorer.validation, None, scorer.human_benchmark
        )
        _record_results(request, results, metrics, environment)


@cache
def _verify_code_fingerprint(name: str, expected: str) -> None:
    if compute_code_fingerprint(name) != expected:
        raise InputError(f"The source of the measure {name} changed during the sweep. Repeat the command.")


def _record_results(
    request: MeasureRequest, results: MetricsBySpec, metrics: dict[str, float], environment: dict[str, str]
) -> None:
    """Add `results`. Remove the measures that have the same spec or a metric of the same name."""
    entries = environment.get(MEASURES_TAG, "").split()
    metric_names: dict[str, list[str]] = json.loads(environment.get(METRIC_NAMES_TAG, "{}"))
    new_metrics = {name: value for values in results.values() for name, value in values.items()}
    for entry, names in list(metric_names.items()):
        if entry.rpartition("@")[0] in results or new_metrics.keys() & names:
            entries = [other for other in entries if other != entry]
            for name in metric_names.pop(entry):
                metrics.pop(name, None)
    metrics |= new_metrics
    for spec in request.measure_specs:
        entries.append(entry := request.get_versioned_spec(spec))
        if not get_builtin_measure(spec) or is_human_measure(spec):
            metric_names[entry] = list(results[spec])
    environment[MEASURES_TAG] = " ".join(entries)
    if metric_names or METRIC_NAMES_TAG in environment:
        environment[METRIC_NAMES_TAG] = json.dumps(metric_names)
