"""The labels of a subset's images."""

from dataclasses import dataclass

import numpy as np

from texbias.data.sources.source import Split


@dataclass(frozen=True)
class Labels:
    """Each array has one entry per image of its split."""

    classes: dict[Split, np.ndarray]
    object_class_map: dict[str, str | None]  # the object class, or shape class, of each class
    styles: dict[Split, np.ndarray] | None = None  # the style, or texture class

    # A pooled dataset (Hermann & Kornblith 3) has no fixed validation images. Both splits list all
    # images, and `select_split_indices` divides them.
    is_pooled: bool = False

    # Integers that are equal for images made from one content image, and from one style image.
    exemplars: dict[Split, np.ndarray] | None = None
    style_exemplars: dict[Split, np.ndarray] | None = None

    # How many classes of the other factor a pooled dataset validates on. With 0, it validates on exemplars.
    held_out_class_count: int = 0

    def get_shape_classes(self, split: Split) -> np.ndarray:
        """Return each image's object class, or its class if that has no object class."""
        names, indices = np.unique(self.classes[split], return_inverse=True)
        return np.array([self.object_class_map[name] or name for name in names.tolist()])[indices]
