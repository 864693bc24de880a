"""Staging the stimuli for a sweep's workers."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from texbias.data.loading.staging import decode_to_cache
from texbias.data.loading.store import PixelFile
from texbias.data.sources.decode import decode_stimulus
from texbias.data.sources.stimuli import Stimuli

if TYPE_CHECKING:
    from texbias.measures.human_images import StagedHumanBenchmark


@dataclass(frozen=True)
class StagedStimuli:
    stimuli: Stimuli
    images: PixelFile
    human_benchmark: "StagedHumanBenchmark | None" = None  # for the measure `human`


def stage_stimuli(stimuli: Stimuli, cache: Path) -> PixelFile:
    """Decode `stimuli` into `cache`, unless it has their pixels at this `decoding_revision`."""
    return decode_to_cache(decode_stimulus, stimuli.paths, stimuli.add_revision(stimuli.digests), cache)
