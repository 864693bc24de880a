"""Scoring models on a published benchmark, as `texbias eval --benchmark` does."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from texbias.analysis.benchmark_scores import BenchmarkScores, score_benchmark
from texbias.analysis.human_benchmark import (
    PEOPLE_NAME,
    HumanBenchmarkResult,
    ScoredModel,
    score_human_benchmark,
)
from texbias.config.components import Component
from texbias.config.measures import BENCHMARK_NAMES
from texbias.data.sources.benchmark_decisions import (
    ObserverTrials,
    PeopleTrials,
    check_trials,
    group_people,
    is_person,
    list_decision_files,
    read_decisions,
    read_people,
)
from texbias.data.sources.human_benchmark import (
    find_image_directories,
    get_default_directory,
    list_image_paths,
    parse_dataset_names,
    select_datasets,
)
from texbias.errors import InputError, suggest_names
from texbias.evaluation import list_named_models
from texbias.evaluation.model_resolver import CheckpointOptions, NamedClassifier, resolve_model
from texbias.io.paths import resolve_output_directory

if TYPE_CHECKING:
    from texbias.evaluation.benchmark_inference import WorkerPool
    from texbias.measures.image_sets import UnitBenchmark


def evaluate_benchmark(
    models: Any,
    benchmark: str = "human",
    stimuli: str | Path | None = None,
    people: Sequence[str | Path] = (),
    datasets: str | Iterable[str] | None = None,
    data: str | Path | None = None,
    layout: Any = None,
    checkpoint: CheckpointOptions | None = None,
    out: str | Path | None = None,
    pool: "WorkerPool | None" = None,
) -> HumanBenchmarkResult | BenchmarkScores:
    """Score `models`, as `evaluate` takes them. The other parameters are the options of `texbias eval`.

    For the human benchmark, a model may also be a file or directory of decisions, which needs no torch.
    `pool` is a `texbias.execution.ray_pool.RayPool`. Without one, the networks run in this process.
    """
    if benchmark not in BENCHMARK_NAMES:
        raise InputError(f"Unknown benchmark {benchmark!r}.{suggest_names(benchmark, BENCHMARK_NAMES)}")
    out, named_models = resolve_output_directory(out), list_named_models(models)
    cache, stimuli_path = out / "cache", Path(stimuli).expanduser() if stimuli else None
    sources = [(name, files) for name, model in named_models if (files := list_model_decisions(model))]
    if benchmark != "human" and (sources or people or datasets):
        raise InputError("Files of decisions, --people and --datasets are only for --benchmark human.")
    # Resolve every name before scoring the first network, which can take minutes.
    checkpoint = (checkpoint or CheckpointOptions()).with_readout_data(data, layout)
    groups = [
        resolve_model(model, name, checkpoint, out, True)
        for name, model in named_models
        if not list_model_decisions(model)
    ]
    networks: Iterable[Any] = chain.from_iterable(groups)
    if benchmark != "human":
        from texbias.evaluation.benchmark_inference import compute_decisions

        units = _load_unit_benchmark(benchmark, stimuli_path, data, layout, cache)
        results = compute_decisions(_require_unique_names(networks, set()), units, cache, pool)
        decisions = [np.concatenate(list(result.decisions.values())) for result in results]
        return score_benchmark(units, decisions, [result.columns for result in results])

    requested = parse_dataset_names(datasets)
    observers = _read_observers(sources, requested)
    # A toolbox checkout among the models also has the images and the people.
    directories = [Path(model).expanduser() for _, model in named_models if list_model_decisions(model)]
    roots = [*([stimuli_path] if stimuli_path else filter(Path.is_dir, directories)), get_default_directory()]
    people_trials = _find_people([Path(path).expanduser() for path in people], observers, roots, requested)
    scored = [ScoredModel(name, trials) for name, trials in observers.items() if not is_person(name)]
    for model in scored:
        select_datasets(model.trials, requested, f"decisions of {model.name}")
        select_datasets(people_trials, list(model.trials), "people's decisions")
        for dataset, trials in model.trials.items():
            check_trials(model.name, dataset, trials, people_trials[dataset].reference)
    if groups:
        root = stimuli_path or next(filter(find_image_directories, roots), roots[-1])
        networks = _require_unique_names(networks, {PEOPLE_NAME, *observers})
        scored += _score_networks(networks, root, people_trials, requested, cache, pool)
    used_datasets = {dataset for model in scored for dataset in model.trials} or people_trials
    return score_human_benchmark(scored, {k: v for k, v in people_trials.items() if k in used_datasets})


def list_model_decisions(model: Any) -> list[Path]:
    """Return the files of decisions that `model` names. A network has none."""
    return list_decision_files(Path(model).expanduser()) if isinstance(model, str | Path) else []


def _read_observers(
    sources: Sequence[tuple[str | None, list[Path]]], datasets: Sequence[str]
) -> dict[str, ObserverTrials]:
    """A source with a name must have one model, which is renamed."""
    observers = read_decisions((file for name, files in sources if not name for file in files), datasets)
    for name, files in sources:
        if name:
            members = read_decisions(files, datasets)
            if (
                len(model_names := [member_name for member_name in members if not is_person(member_name)])
                != 1
                or name in observers
            ):
                raise InputError(
                    f"The name {name} must be unique, and its files must have exactly one model."
                )
            observers |= {name: members.pop(model_names[0])} | members
    if PEOPLE_NAME in observers:
        raise InputError(f"A model cannot have the name {PEOPLE_NAME}. Name people subject-01, subject-02…")
    if sources and not observers:
        raise InputError(f"The files of decisions have none of the datasets {', '.join(datasets)}.")
    return observers


def _find_people(
    paths: Sequence[Path],
    observers: Mapping[str, ObserverTrials],
    roots: Sequence[Path],
    datasets: Sequence[str],
) -> dict[str, PeopleTrials]:
    """Return the people of `paths`, or else of `observers`, or else of the first root that has any."""
    people = read_people(paths, datasets) if paths else group_people(observers)
    for root in () if paths else roots:
        people = people or read_people([root], datasets)
    select_datasets(people, datasets, f"people's decisions in {' or '.join(map(str, paths or roots))}")
    return people


def _require_unique_names(networks: Iterable[NamedClassifier], names: set[str]) -> Iterator[NamedClassifier]:
    def add_name(network: NamedClassifier) -> NamedClassifier:
        if network.name in names:
            raise InputError(f"Two models have the name {network.name}. Each model needs a unique name.")
        names.add(network.name)
        return network

    return map(add_name, networks)


def _score_networks(
    networks: Iterable[NamedClassifier],
    root: Path,
    people: Mapping[str, PeopleTrials],
    requested: Sequence[str],
    cache: Path,
    pool: "WorkerPool | None",
) -> list[ScoredModel]:
    from texbias.evaluation.benchmark_inference import compute_decisions
    from texbias.measures.human_images import create_image_set, decide_categories, list_categories
    from texbias.measures.image_sets import Benchmark

    directories = find_image_directories(root)
    datasets = select_datasets(directories, requested, f"images in {root}")
    select_datasets(people, datasets, "people's decisions")
    paths = {
        name: list_image_paths(directories[name], people[name].reference.image_ids.tolist())
        for name in datasets
    }
    image_sets = {name: create_image_set(paths[name], cache) for name in datasets}
    references = {
        name: replace(people[name].reference, image_names=np.array([Path(path).name for path in paths[name]]))
        for name in datasets
    }
    results = compute_decisions(
        networks, Benchmark(image_sets, list_categories, decide_categories), cache, pool
    )
    return [
        ScoredModel(
            result.columns.pop("model"),
            {name: replace(references[name], responses=result.decisions[name]) for name in datasets},
            len(list_categories(result.output_classes)),
            result.columns,
        )
        for result in results
    ]


def _load_unit_benchmark(
    name: str, stimuli: Path | None, data: str | Path | None, layout: Any, cache: Path
) -> "UnitBenchmark":
    from texbias.data.sources.layouts import open_source
    from texbias.measures import burgert, configural, refined_bias

    if name.startswith("suppression"):
        if stimuli or not data:
            raise InputError(f"--benchmark {name} takes its images from --data, and not from --stimuli.")
        layout = layout and Component.parse(layout)
        source = open_source(Path(data).expanduser(), cache, validation_only=True, layout=layout)
        return burgert.load_benchmark(source, has_curves=name == "suppression-curves")
    if not stimuli:
        raise InputError(f"--benchmark {name} requires its images, as --stimuli PATH.")
    if name == "configural":
        return configural.load_benchmark(stimuli)
    return refined_bias.load_benchmark(stimuli, cache)
