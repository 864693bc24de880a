"""The classes that each split of a pooled dataset selects."""

import math

import numpy as np


def select_split_classes(names: np.ndarray, count: int, split: int) -> np.ndarray:
    """Return `count` distinct `names`. The splits' selections are disjoint until the names are exhausted."""
    distinct = np.unique(names)
    shuffled = distinct[create_stable_rng(0).permutation(len(distinct))]
    # After each full cycle the offset advances by one, so that selections do not repeat.
    offset = split * count + split * count // math.lcm(count, len(distinct))
    return np.unique(shuffled.take(range(offset, offset + count), mode="wrap"))


def create_stable_rng(seed: int) -> np.random.RandomState:
    """NumPy guarantees this generator's stream across releases, unlike that of `default_rng`."""
    return np.random.RandomState(seed)
