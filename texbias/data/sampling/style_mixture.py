"""Mixes natural training images with their stylized copies in any ratio (Geirhos et al. 2019)."""

from dataclasses import dataclass

import numpy as np

from texbias.data.sampling.labels import Labels
from texbias.data.sampling.splits import SplitIndices, select_split_indices
from texbias.data.sources.source import SPLITS
from texbias.data.sources.stylized import NATURAL_STYLE
from texbias.errors import InputError

_RANDOM_STREAM = 1700


@dataclass(frozen=True)
class StyleMixture:
    """The stylized copies of training image `i` are `copy_rows[starts[i] : starts[i] + copy_counts[i]]`."""

    copy_rows: np.ndarray
    starts: np.ndarray
    copy_counts: np.ndarray

    @staticmethod
    def from_labels(labels: Labels) -> "StyleMixture":
        if labels.is_pooled or not (labels.styles and labels.exemplars):
            raise InputError("it has no stylized copies of natural images")
        is_natural, exemplars = labels.styles["train"] == NATURAL_STYLE, labels.exemplars["train"]
        _, content_ids = np.unique(exemplars, return_inverse=True)
        natural_counts, copy_counts = (np.bincount(content_ids, mask) for mask in (is_natural, ~is_natural))
        for is_invalid, problem in (
            (natural_counts != 1, f"do not have exactly one file of the style {NATURAL_STYLE!r}"),
            (copy_counts == 0, "have no stylized copy"),
        ):
            if is_invalid.any():
                raise InputError(f"{is_invalid.sum():,} of its {len(is_invalid):,} training images {problem}")
        if NATURAL_STYLE not in labels.styles["val"]:
            raise InputError(f"it has no validation images of the style {NATURAL_STYLE!r}")
        copy_rows = np.flatnonzero(~is_natural)
        copy_rows = copy_rows[np.argsort(content_ids[copy_rows], kind="stable")]
        starts = np.searchsorted(content_ids[copy_rows], content_ids)
        return StyleMixture(copy_rows, starts, copy_counts.astype(np.int64)[content_ids])

    def replace_rows(self, rows: np.ndarray, fraction: float, seed: int, step: int) -> np.ndarray:
        """Replace `fraction` of a batch's natural `rows` with a random stylized copy of each.

        The count is rounded stochastically. The draws do not depend on `fraction`, so the images that a
        smaller fraction replaces are a subset of those that a larger one replaces.
        """
        rng = np.random.default_rng([seed, _RANDOM_STREAM, step])
        is_replaced = rng.permutation(len(rows)) + rng.random() < fraction * len(rows)
        copy_indices = self.starts[rows] + rng.integers(self.copy_counts[rows])
        return np.where(is_replaced, self.copy_rows[copy_indices], rows)


def select_natural_indices(labels: Labels, split: int, fraction: float, holdout: float) -> SplitIndices:
    """Select the images that `select_split_indices` selects from the dataset before it was stylized."""
    assert labels.styles
    rows = {name: np.flatnonzero(labels.styles[name] == NATURAL_STYLE) for name in SPLITS}
    natural = Labels({name: labels.classes[name][rows[name]] for name in SPLITS}, labels.object_class_map)
    indices = select_split_indices(natural, "shape", split, fraction, holdout)
    return SplitIndices(rows["train"][indices.train], rows["val"], rows["train"][indices.holdout])
