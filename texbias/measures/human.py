"""The measure `human`: a network's scores on the human benchmark."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch

from texbias.config.components import Component
from texbias.config.measures import HUMAN_MEASURE, is_human_measure
from texbias.data.sources.benchmark_decisions import PeopleTrials
from texbias.data.sources.human_benchmark import CATEGORIES, DATASETS
from texbias.errors import InputError
from texbias.measures.context import MeasureContext
from texbias.measures.human_images import (
    HumanBenchmarkData,
    decide_categories,
    get_scored_mask,
    list_categories,
)
from texbias.measures.human_scores import (
    SCORE_NAMES,
    average_conditions,
    describe_partial_coverage,
    score_conditions,
)
from texbias.measures.image_sets import OutputClasses, iterate_batches
from texbias.models.classifier import validate_logits


def load_measure_data(specs: Sequence[str], cache: Path | None) -> HumanBenchmarkData | None:
    """Load the data that the `human` measure among `specs` names, if there is one."""
    human_specs = list(dict.fromkeys(filter(is_human_measure, specs)))
    if len(human_specs) > 1:
        raise InputError(f"{' and '.join(human_specs)} would return the same metrics. Give one of them.")
    if not human_specs:
        return None
    arguments = {key: str(value) for key, value in Component.parse(human_specs[0]).arguments}
    return HumanBenchmarkData.load(cache, arguments.get("path"), arguments.get("datasets"))


def get_metric_prefix(people: Mapping[str, PeopleTrials], output_classes: OutputClasses) -> str:
    class_count = len(list_categories(output_classes)) if any(output_classes) else len(CATEGORIES)
    return f"{'partial_' * bool(describe_partial_coverage(people, class_count))}{HUMAN_MEASURE}_"


def list_feature_requests(context: MeasureContext, path: str = "", datasets: str = "") -> list[object]:
    if any(context.output_classes):
        list_categories(context.output_classes)
    return []


def compute_metrics(context: MeasureContext, path: str = "", datasets: str = "") -> dict[str, float]:
    """`path` and `datasets` select `context.human_benchmark`. Outputs that are not classes give NaN."""
    benchmark = context.human_benchmark
    assert benchmark
    prefix = get_metric_prefix(benchmark.people, context.output_classes)
    if not any(context.output_classes):
        return {prefix + name: math.nan for name in SCORE_NAMES}
    device = next(iter(context.stimulus_pixels)).device
    batches = iterate_batches(
        benchmark.images.path, range(len(benchmark.images.sizes)), context.resolution, device
    )
    with torch.no_grad():
        responses = decide_categories(
            validate_logits(context.compute_logits(batches)), context.output_classes
        )
    scores = {}
    for dataset, people in benchmark.people.items():
        is_correct = get_scored_mask(dataset, people)
        own_responses, responses = np.split(responses, [is_correct.sum()])
        is_correct[is_correct.copy()] = own_responses == people.reference.categories[is_correct]
        by_condition = score_conditions(is_correct[None], people, DATASETS[dataset].scored_conditions)
        scores[dataset] = average_conditions(dataset, by_condition, people)
    metrics = {
        prefix + name: float(np.mean([dataset_scores[name] for dataset_scores in scores.values()]))
        for name in SCORE_NAMES
    }
    return metrics | {
        f"{prefix}{name}/{dataset}": score.item()
        for dataset in scores
        for name, score in scores[dataset].items()
    }
