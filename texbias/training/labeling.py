"""Labeling schemes: the class and style of each output of the head."""

from dataclasses import dataclass, field
from itertools import product

import numpy as np

from texbias.data.sampling.labels import Labels
from texbias.data.sources.source import Split
from texbias.data.sources.synsets import SUPERCLASS_BY_SYNSET
from texbias.errors import InputError


@dataclass(frozen=True)
class HeadSpec:
    """Outputs are named by class, as `cat/natural` for a class in a style, and as `/natural` for a style."""

    output_names: list[str]
    output_objects: list[str | None]  # the object class that each output counts towards
    output_styles: list[str | None]  # and its style

    # The target of each (class, style), with "" for a factor that the head ignores. A target is the index of
    # an output, except that a multilabel head has the targets of a granular head.
    target_indices: dict[tuple[str, str], int] = field(default_factory=dict)

    @property
    def object_classes(self) -> list[str]:
        return sorted({name for name in self.output_objects if name})

    @property
    def style_classes(self) -> list[str]:
        return sorted({style for style in self.output_styles if style})

    def compute_targets(self, labels: Labels, split: Split) -> np.ndarray:
        """Each image's target, or -1 if the head has none for it."""
        empty_labels = [""] * len(labels.classes[split])
        classes = labels.classes[split].tolist() if self.object_classes else empty_labels
        styles = labels.styles[split].tolist() if labels.styles and self.style_classes else empty_labels
        pairs = zip(classes, styles, strict=True)
        return np.array([self.target_indices.get(pair, -1) for pair in pairs], np.int64)


# For a self-supervised network, whose outputs are not classes.
NO_HEAD = HeadSpec([], [], [])


def build_head(labeling: str, labels: Labels) -> HeadSpec:
    train_classes, objects = np.unique(labels.classes["train"]).tolist(), labels.object_class_map
    if labeling in ("fine", "imagenet"):
        if all(name == shape for name, shape in objects.items()):
            raise InputError(
                f"labeling={labeling} needs class directories named by ImageNet synset, such as n02123045. "
                "With other names, labeling=superclass gives each directory its own output."
            )
        return _build_class_head(train_classes, [objects[name] for name in train_classes])

    shapes = sorted({shape for name in train_classes if (shape := objects[name])})
    indices = {name: shapes.index(shape) for name, shape in objects.items() if shape in shapes}
    if labeling in ("superclass", "shape"):
        targets = {(name, ""): i for name, i in indices.items()}
        return HeadSpec(shapes, [*shapes], [None] * len(shapes), targets)

    if len(styles := list_style_classes(labels)) < 2:
        raise MissingStylesError(f"labeling={labeling} needs images in two or more styles.")
    style_head = HeadSpec(
        [f"/{style}" for style in styles],
        [None] * len(styles),
        [*styles],
        {("", style): j for j, style in enumerate(styles)},
    )
    if labeling == "texture":
        return style_head
    targets = {
        (name, style): i * len(styles) + j for name, i in indices.items() for j, style in enumerate(styles)
    }
    if labeling == "multilabel":
        names, output_objects = [*shapes, *style_head.output_names], [*shapes, *style_head.output_objects]
        return HeadSpec(names, output_objects, [None] * len(shapes) + [*styles], targets)
    pairs = list(product(shapes, styles))
    names = ["/".join(pair) for pair in pairs]
    return HeadSpec(names, [name for name, _ in pairs], [style for _, style in pairs], targets)


class MissingStylesError(InputError):
    """The data lacks the style labels that a scheme needs."""


def list_style_classes(labels: Labels) -> list[str]:
    return np.unique(labels.styles["train"]).tolist() if labels.styles else []


def build_imagenet_head() -> HeadSpec:
    """The 1,000 outputs of published ImageNet weights."""
    from timm.data import ImageNetInfo

    synsets = ImageNetInfo().label_names()
    return _build_class_head(synsets, [SUPERCLASS_BY_SYNSET.get(name) for name in synsets])


def _build_class_head(names: list[str], objects: list[str | None]) -> HeadSpec:
    return HeadSpec(names, objects, [None] * len(names), {(name, ""): i for i, name in enumerate(names)})
