"""The images of a stylized dataset that the estimator of Islam et al. pairs."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from texbias.data.stylize_record import RECORD_FILENAME, read_record
from texbias.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

    from texbias.data.sources.stimuli import Stimuli


@dataclass(frozen=True)
class StylizedPairs:
    """Stylized images and their labels. The arrays are as in `Stimuli`."""

    shapes: np.ndarray
    textures: np.ndarray
    shape_exemplars: np.ndarray
    texture_exemplars: np.ndarray
    pixels: "Iterable[Tensor]" = ()


type CueSource = "Stimuli | StylizedPairs"


def read_stylized_pairs(root: Path) -> tuple[StylizedPairs, list[str]]:
    """The labels and paths of the validation images in `root`, or of all images if it has none.

    Each style image is a separate texture. So is `natural`, but two natural images are no texture pair.
    """
    rows = read_record(root)
    rows = [row for row in rows if row.split == "val"] or rows
    if not rows:
        raise InputError(f"{root / RECORD_FILENAME} lists no images.")
    files = [root / row.file for row in rows]
    if missing := next((file for file in files if not file.is_file()), None):
        raise InputError(f"{root / RECORD_FILENAME} lists {missing}, which does not exist.")
    classes, contents, styles = np.array([(row.class_name, row.content, row.style_image) for row in rows]).T
    return StylizedPairs(classes, styles, contents, styles), list(map(str, files))
