"""Batches of images that display a progress bar, if standard error is a terminal."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from tqdm import tqdm

from texbias.measures.crops import CropBatches


@dataclass(frozen=True)
class ProgressBatches(CropBatches):
    description: str

    def __iter__(self) -> Iterator[torch.Tensor]:
        with tqdm(
            desc=self.description, total=len(self.items), unit="image", leave=False, disable=None
        ) as bar:
            for pixels in super().__iter__():
                yield pixels
                bar.update(len(pixels))
