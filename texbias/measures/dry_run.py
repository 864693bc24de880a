"""The context in which measures are validated before anything trains."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from texbias.data.loading.augment import Normaliser
from texbias.data.sampling.splits import sample_evenly
from texbias.data.sources.decode import decode_stimulus
from texbias.data.sources.stimuli import Stimuli
from texbias.measures.context import MeasureContext
from texbias.measures.crops import CropBatches


def sample_stimuli(stimuli: Stimuli, max_count: int) -> Stimuli:
    indices = sample_evenly(np.arange(len(stimuli.names)), max_count)
    arrays = {name: value for name, value in vars(stimuli).items() if isinstance(value, np.ndarray)}
    return replace(stimuli, **{name: array[indices] for name, array in arrays.items()})


def create_dry_run_context(
    model: nn.Module, resolution: int, stimuli: Stimuli, output_classes: Sequence[str | None]
) -> MeasureContext:
    """Create a context on the CPU, in which the stimuli and their shapes are also the validation set."""
    device = torch.device("cpu")
    pixels = CropBatches(decode_stimulus, stimuli.paths.tolist(), resolution, device)
    return MeasureContext(
        model, resolution, Normaliser(device), stimuli, pixels, output_classes, pixels, stimuli.shapes
    )
