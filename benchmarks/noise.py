"""A dataset and stimuli of noise, for machines that have no images."""

from pathlib import Path

import numpy as np

from texbias.data.loading.staging import StagedDataset
from texbias.data.loading.stimulus_pixels import StagedStimuli
from texbias.data.loading.store import PixelFile
from texbias.data.sampling.labels import Labels
from texbias.data.sources.stimuli import Stimuli

# With 500 steps, evaluation has about the fraction of the work that it has in the paper's recipe.
TRAIN_COUNT, VAL_COUNT, STIMULUS_COUNT = 4096, 512, 256


def _write_noise_images(size: tuple[int, ...], count: int, directory: Path) -> PixelFile:
    random = np.random.default_rng(0)
    noise = (random.integers(256, size=(*size, 3), dtype=np.uint8) for _ in range(count))
    return PixelFile.load_or_write(directory / f"{size[0]}-{count}.pixels", noise)


def make_noise_dataset(size: tuple[int, ...], directory: Path) -> tuple[StagedDataset, StagedStimuli]:
    names = np.array([f"class{index:02}" for index in range(16)])
    data = StagedDataset(
        fingerprint=str(size),
        images={
            "train": _write_noise_images(size, TRAIN_COUNT, directory),
            "val": _write_noise_images(size, VAL_COUNT, directory),
        },
        labels=Labels(
            classes={"train": np.resize(names, TRAIN_COUNT), "val": np.resize(names, VAL_COUNT)},
            object_class_map={name: name for name in names.tolist()},
        ),
    )
    shapes, textures = np.resize(names, STIMULUS_COUNT), np.resize(np.roll(names, 1), STIMULUS_COUNT)
    stimuli = Stimuli(shapes, shapes, shapes, textures, np.zeros(STIMULUS_COUNT))
    return data, StagedStimuli(stimuli, _write_noise_images((224, 224), STIMULUS_COUNT, directory))
