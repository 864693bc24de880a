"""The images of the human benchmark, and a network's decisions on them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from torch import Tensor

from texbias.data.loading.store import PixelFile
from texbias.data.sources.benchmark_decisions import PeopleTrials, read_people
from texbias.data.sources.decode import decode_stimulus
from texbias.data.sources.human_benchmark import (
    CATEGORIES,
    DATASETS,
    find_image_directories,
    get_default_directory,
    list_image_paths,
    parse_dataset_names,
    select_datasets,
)
from texbias.errors import InputError
from texbias.io.digests import compute_file_digests, compute_fingerprint
from texbias.measures.decisions import predict_classes
from texbias.measures.image_sets import ImageSet, OutputClasses, resize_image


def list_categories(output_classes: OutputClasses) -> list[str]:
    """Return the benchmark's categories that the network has. Fewer than two raise InputError."""
    categories = sorted({name.lower() for name in output_classes if name}.intersection(CATEGORIES))
    if len(categories) < 2:
        raise InputError(
            f"The network has {len(categories)} of the human benchmark's categories, and needs at least 2. "
            f"They are {', '.join(CATEGORIES)}."
        )
    return categories


def decide_categories(logits: Tensor, output_classes: OutputClasses) -> np.ndarray:
    """Return the category with the highest mean probability, as the toolbox does."""
    classes = [name and name.lower() for name in output_classes]
    return predict_classes(logits, classes, list_categories(classes), "mean")


def create_image_set(paths: Sequence[str], cache: Path | None) -> ImageSet:
    return ImageSet(_read_image, np.array(paths, dtype=object), compute_file_digests(paths, cache), "human 1")


def _read_image(path: str) -> np.ndarray:
    return resize_image(decode_stimulus(path))


def get_scored_mask(dataset: str, people: PeopleTrials) -> np.ndarray:
    return np.isin(people.reference.conditions, DATASETS[dataset].scored_conditions)


@dataclass(frozen=True)
class StagedHumanBenchmark:
    """`images` has the images of the scored conditions, in the order of `people`."""

    people: Mapping[str, PeopleTrials]
    images: PixelFile


@dataclass(frozen=True)
class HumanBenchmarkData:
    """The input of the measure `human`."""

    people: Mapping[str, PeopleTrials]
    image_set: ImageSet

    @staticmethod
    def load(
        cache: Path | None, path: str | None = None, datasets: str | Iterable[str] | None = None
    ) -> "HumanBenchmarkData":
        root = Path(path).expanduser() if path else get_default_directory()
        directories = find_image_directories(root)
        names = select_datasets(directories, parse_dataset_names(datasets), f"images in {root}")
        people = read_people([root], names)
        select_datasets(people, names, f"people's decisions in {root}")
        paths = []
        for name, trials in people.items():
            image_ids = trials.reference.image_ids[get_scored_mask(name, trials)]
            paths += list_image_paths(directories[name], image_ids.tolist())
        return HumanBenchmarkData(people, create_image_set(paths, cache))

    @property
    def fingerprint(self) -> str:
        people = [f"{name} {trials.fingerprint}" for name, trials in self.people.items()]
        return compute_fingerprint(self.image_set.digests, people)

    def stage(self, cache: Path) -> StagedHumanBenchmark:
        return StagedHumanBenchmark(self.people, self.image_set.stage(cache))
