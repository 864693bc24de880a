"""The human benchmark for 1 and 10 networks, against a DataLoader loop with the toolbox's settings.

Each case runs in a separate process, on one thread and with an empty cache. Imports are not timed.
"""

import copy
import multiprocessing
import os
import resource
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader
from torchvision import datasets as torchvision_datasets
from torchvision import transforms

from benchmarks.rows import BenchmarkRow, make_row, time_command
from texbias.data.sources.human_benchmark import CATEGORIES, find_image_directories
from texbias.data.sources.synsets import list_output_superclasses
from texbias.evaluation.benchmark_inference import compute_decisions
from texbias.evaluation.model_resolver import NamedClassifier
from texbias.measures import human_images
from texbias.measures.image_sets import Benchmark
from texbias.models.classifier import Classifier
from texbias.models.pretrained import load_pretrained

# Maps the networks and the images' directories to decisions of shape (networks, images).
Scorer = Callable[[Iterator[NamedClassifier], Sequence[Path]], np.ndarray]


def run_benchmark(
    data: str, network: str, datasets: list[str] | None, counts: list[int]
) -> Iterator[BenchmarkRow]:
    directories = [
        path for name, path in find_image_directories(Path(data)).items() if name in (datasets or [name])
    ]
    for count in counts:
        (seconds, memory, actual), (peer_seconds, peer_memory, expected) = (
            _run_in_subprocess(score, network, count, directories)
            for score in (_score, _score_with_data_loader)
        )
        name = f"{count} × {network}, {actual.shape[1]:,} images"
        yield make_row(name, "CPU s", seconds, peer_seconds)
        yield make_row(name, "peak GB", memory, peer_memory)
        yield make_row(
            f"{name}, {len(np.unique(actual))} categories chosen",
            "different decisions",
            (actual != expected).sum().item(),
        )
    start_seconds = _get_cpu_seconds()
    time_command(sys.executable, "-m", "texbias", "eval", data, "--benchmark", "human")
    yield make_row(
        "statistics of all the decision files, whole command", "CPU s", _get_cpu_seconds() - start_seconds
    )


def _get_cpu_seconds() -> float:
    return sum(os.times()[:4])  # of this process and its children


def _run_in_subprocess(*arguments: Any) -> tuple[float, float, np.ndarray]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure, *arguments).result()


def _measure(
    score: Scorer, network: str, count: int, directories: Sequence[Path]
) -> tuple[float, float, np.ndarray]:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    base = load_pretrained(network)

    def perturb_weights(seed: int) -> NamedClassifier:
        classifier = copy.deepcopy(base)
        *_, parameter = classifier.model.parameters()
        parameter.data += 0.1 * torch.randn(parameter.shape, generator=torch.Generator().manual_seed(seed))
        return NamedClassifier(str(seed), classifier)

    start_seconds = _get_cpu_seconds()
    decisions = score(map(perturb_weights, range(count)), directories)
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    return _get_cpu_seconds() - start_seconds, memory, decisions


def _open_dataset(directory: Path, classifier: Classifier) -> torchvision_datasets.ImageFolder:
    steps = [transforms.ToTensor(), transforms.Normalize(classifier.mean, classifier.std)]
    return torchvision_datasets.ImageFolder(directory, transforms.Compose(steps))


def _score(networks: Iterator[NamedClassifier], directories: Sequence[Path]) -> np.ndarray:
    with tempfile.TemporaryDirectory() as cache:
        paths = {
            str(model_directory): [
                path for path, _ in torchvision_datasets.ImageFolder(model_directory).samples
            ]
            for model_directory in directories
        }
        image_sets = {name: human_images.create_image_set(paths[name], Path(cache)) for name in paths}
        benchmark = Benchmark(image_sets, human_images.list_categories, human_images.decide_categories)
        results = compute_decisions(networks, benchmark, Path(cache))
    return np.stack([np.concatenate([result.decisions[name] for name in paths]) for result in results])


def _score_with_data_loader(networks: Iterator[NamedClassifier], directories: Sequence[Path]) -> np.ndarray:
    """The toolbox's batch size, its 20 workers limited to the cores, and a vectorised class mapping."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    is_member = np.array(list_output_superclasses())[:, None] == np.array(CATEGORIES, dtype=object)
    create_loader = partial(
        DataLoader, batch_size=64, num_workers=min(20, os.cpu_count() or 1), multiprocessing_context="fork"
    )
    decisions = []
    for _, classifier, _ in networks:
        model, parts = classifier.model.to(device).eval(), []
        for directory in directories:
            for images, _ in create_loader(_open_dataset(directory, classifier)):
                with torch.no_grad():
                    probabilities = model(images.to(device)).softmax(1).cpu().numpy()
                parts.append((probabilities @ is_member / is_member.sum(axis=0)).argmax(axis=1))
        decisions.append(np.array(CATEGORIES)[np.concatenate(parts)])
    return np.stack(decisions)
