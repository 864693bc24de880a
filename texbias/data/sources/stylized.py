"""The layout that `texbias stylize` writes: `<split>/<class>/<style>/<stem>`, marked by stylize.json."""

import os
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from texbias.data.sources.source import ImageListing
from texbias.errors import InputError
from texbias.io.digests import compute_digest

NATURAL_STYLE = "natural"


def add_style_labels(listing: ImageListing, class_directories: Mapping[str, str]) -> ImageListing:
    """Images of one class with the same stem in different style directories share a content image."""
    styles, exemplars = [], []
    for file, class_name in zip(listing.image_ids.tolist(), listing.classes.tolist(), strict=True):
        style, _, relative_path = file[len(class_directories[class_name]) + 1 :].partition(os.sep)
        if not relative_path:
            raise InputError(f"{file} has no style: it is outside the style directories of its class.")
        styles.append(style)
        exemplars.append(compute_digest(os.fsencode(f"{class_name}/{relative_path.rpartition('.')[0]}")))
    return replace(listing, styles=np.array(styles, dtype=str), exemplars=np.array(exemplars, dtype=np.int64))
