"""The random streams of the augmentations."""

from enum import IntEnum, auto

import numpy as np


class RandomStream(IntEnum):
    """Each augmentation has its own, so that enabling one does not change the draws of another."""

    POLICY = 100  # distinct from the streams of the sample order, the crops and the distortions
    ROTATE = auto()
    SOBEL = auto()
    CUTOUT = auto()
    ERASING = auto()
    MIXING = auto()

    def create_generator(self, seed: int, step: int) -> np.random.Generator:
        return np.random.default_rng([seed, self.value, step])
