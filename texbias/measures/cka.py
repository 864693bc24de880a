"""Linear CKA from minibatches, with the unbiased estimator of HSIC (Nguyen, Raghu & Kornblith 2021)."""

import numpy as np
import torch

# The estimator divides by n (n - 3).
MIN_IMAGE_COUNT = 4


def compute_centred_gram(values: torch.Tensor) -> torch.Tensor:
    """A batch's Gram matrix as a float64 vector, such that the dot product of two is their unbiased HSIC."""
    count = len(values)
    # The estimator ignores an offset. Subtracting it preserves precision, and zeroes a constant layer.
    shifted = values - values[0]
    # The column order does not affect the result, so use the memory order, which needs no copy.
    columns = sorted(range(1, shifted.ndim), key=shifted.stride, reverse=True)
    rows = shifted.permute(0, *columns).reshape(count, -1)
    gram = (rows @ rows.T).double().fill_diagonal_(0)
    means = gram.sum(0) / (count - 2)
    gram += means.sum() / (count - 1) - means - means[:, None]
    return gram.fill_diagonal_(0).flatten() / (count * (count - 3)) ** 0.5


class CKA:
    """Accumulates the similarity of each layer of one network to each layer of another."""

    def __init__(self) -> None:
        self._sums: list[torch.Tensor] = []

    def add_batch(self, first: torch.Tensor, second: torch.Tensor) -> None:
        """`first` and `second` have a row of `compute_centred_gram` for each layer, from the same images."""
        terms = [first @ second.T, first.square().sum(1), second.square().sum(1)]
        self._sums = list(map(torch.add, self._sums, terms)) if self._sums else terms

    def compute_similarity(self) -> np.ndarray:
        """NaN for a layer that is constant."""
        cross_terms, first, second = self._sums
        return (cross_terms / torch.outer(first.sqrt(), second.sqrt())).cpu().numpy()


def make_shuffled_batches(count: int, size: int) -> list[np.ndarray]:
    """Split `count` indices into batches of at least `size`.

    They are shuffled, because centring a batch of one class would remove the variance between classes.
    """
    return np.array_split(np.random.RandomState(0).permutation(count), max(1, count // size))
