"""Data parallelism. Rank r of N computes what one process computes for the r-th Nth of a batch's parts."""

from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from texbias.config.components import is_user_component
from texbias.config.recipe import Recipe
from texbias.data.loading.store import BatchLoader, PackedImages
from texbias.training.rank_group import RankGroup

# Distinct from the streams of the sample order and the augmentations.
_RANDOM_STREAM = 1001


def list_batch_norms(modules: nn.Module) -> list[nn.modules.batchnorm._BatchNorm]:
    """Return the layers whose running statistics are exponential moving averages."""
    norms = (module for module in modules.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm))
    return [norm for norm in norms if norm.track_running_stats and norm.momentum is not None]


def _flatten(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def _unflatten_into(tensors: Sequence[Tensor], values: Tensor) -> None:
    pieces = values.split([tensor.numel() for tensor in tensors])
    torch._foreach_copy_(list(tensors), [p.view(t.shape) for p, t in zip(pieces, tensors, strict=True)])


@dataclass(frozen=True)
class _ShardLoader:
    """Reads only `indices` of each batch. The others are 1-pixel placeholders, so no random draw moves."""

    loader: BatchLoader
    indices: np.ndarray
    batch_size: int

    def iterate_batches(self, batches: Iterable[np.ndarray]) -> Generator[PackedImages, None, None]:
        shards = self.loader.iterate_batches(rows[self.indices] for rows in batches)
        try:
            for shard in shards:
                images = shard[np.zeros(self.batch_size, dtype=np.int64)]
                images = replace(images, sizes=np.ones_like(images.sizes))
                images.offsets[self.indices], images.sizes[self.indices] = shard.offsets, shard.sizes
                yield images
        finally:
            shards.close()


class Replica:
    """One rank's copy of the modules. After each update, all copies are equal."""

    def __init__(self, group: RankGroup, modules: nn.Module) -> None:
        self._group = group
        norms = list_batch_norms(modules)
        self._statistics = [
            norm.get_buffer(name) for norm in norms for name in ("running_mean", "running_var")
        ]
        self._counters = [norm.get_buffer("num_batches_tracked") for norm in norms]
        if norms:
            device, sizes = self._counters[0].device, torch.tensor([2 * norm.num_features for norm in norms])
            self._retentions = torch.tensor([1 - (norm.momentum or 0) for norm in norms], device=device)
            self._layer_indices = torch.arange(len(norms)).repeat_interleave(sizes).to(device)

    def shard_loader(self, loader: BatchLoader, recipe: Recipe) -> BatchLoader:
        """Return a loader that skips the images on which this rank's shard does not depend."""
        has_user_code = is_user_component(recipe.augmentation) or is_user_component(recipe.objective)
        if has_user_code or recipe.contrast_schedule == "dvd":
            return loader  # these may combine any images of a batch
        indices = np.split(np.arange(recipe.batch_size), self._group.size)[self._group.rank]
        if recipe.mixup or recipe.cutmix:
            indices = np.union1d(indices, recipe.batch_size - 1 - indices)
        return _ShardLoader(loader, indices, recipe.batch_size)

    def select_shard(self, batch: Tensor) -> Tensor:
        return batch.chunk(self._group.size)[self._group.rank]

    def seed_step(self, generator: torch.Generator, seed: int, step: int) -> None:
        """Give each rank its own dropout masks. A checkpoint then needs the generator of rank 0 only."""
        if rank := self._group.rank:
            sequence = np.random.SeedSequence([seed, _RANDOM_STREAM, step, rank])
            generator.manual_seed(int(sequence.generate_state(1, np.uint64)[0]))

    def record_statistics(self) -> None:
        """Call before the forward passes of each update."""
        if self._counters:
            self._initial_statistics = _flatten(self._statistics)
            self._initial_counts = torch.stack(self._counters)

    @torch.no_grad()
    def synchronise(self, parameters: Sequence[Tensor], means: Sequence[Tensor]) -> None:
        """Average the gradients of `parameters` and the tensors `means`, and merge the running statistics."""
        # A parameter that no rank used keeps no gradient, so that its optimiser skips it.
        use_counts = self._group.sum_in_place(torch.tensor([int(p.grad is not None) for p in parameters]))
        averaged = list(means)
        for parameter, use_count in zip(parameters, use_counts.tolist(), strict=True):
            if use_count:
                parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                averaged.append(parameter.grad)
        _unflatten_into(averaged, self._group.sum_in_place(_flatten(averaged).div_(self._group.size)))
        if self._counters:
            self._merge_statistics()

    def _merge_statistics(self) -> None:
        """Compute the moving averages that running the ranks' parts in sequence would give.

        Rank r turns the initial value x into a * x + c_r. In sequence, each later rank multiplies c_r by a.
        """
        rank, size = self._group.rank, self._group.size
        pass_counts = torch.stack(self._counters) - self._initial_counts
        retentions = (self._retentions**pass_counts)[self._layer_indices]
        terms = _flatten(self._statistics)
        if rank:
            terms -= retentions * self._initial_statistics
        _unflatten_into(self._statistics, self._group.sum_in_place(terms * retentions ** (size - 1 - rank)))
        _unflatten_into(self._counters, self._initial_counts + size * pass_counts)
