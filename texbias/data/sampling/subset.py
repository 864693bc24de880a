"""Selects the images that a recipe trains and validates on (Hermann & Kornblith 7.2)."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from texbias.data.sampling.labels import Labels
from texbias.data.sampling.overlap import check_overlap
from texbias.data.sampling.splits import rank_within_groups
from texbias.data.sources.decode import estimate_bytes
from texbias.data.sources.pools import PooledSource
from texbias.data.sources.source import SPLITS, DatasetSource, ImageListing, Split
from texbias.errors import InputError
from texbias.io.digests import compute_fingerprint

_SUPERCLASS_HINT = "Of ImageNet's synsets, only those in the 16 superclasses count."


@dataclass(frozen=True)
class Subset:
    """The selected images, sorted by class and digest, so that the order depends on no path or layout."""

    source: DatasetSource
    listings: dict[Split, ImageListing]
    digests: dict[Split, np.ndarray]
    includes_all_classes: bool
    is_complete: bool  # whether images_per_class excluded no training image
    undersized_classes: dict[str, int]  # the size of each class with fewer than images_per_class images
    unvalidated_classes: list[str]  # object classes with training images but no validation image
    untrained_classes: list[str]  # validation classes that are excluded because they have no training image
    duplicate_count: int = 0  # validation images that equal a training image

    @property
    def distinct_splits(self) -> tuple[Split, ...]:
        """The splits whose pixels must be stored. The two splits of a pooled dataset are identical."""
        return ("train",) if isinstance(self.source, PooledSource) else SPLITS

    @cached_property
    def labels(self) -> Labels:
        def get_column(name: str) -> dict[Split, np.ndarray] | None:
            arrays = {split: getattr(listing, name) for split, listing in self.listings.items()}
            return None if arrays["train"] is None else arrays

        classes = {split: listing.classes for split, listing in self.listings.items()}
        styles, exemplars = get_column("styles"), get_column("exemplars")
        if not isinstance(self.source, PooledSource):
            return Labels(classes, self.source.object_class_map, styles, exemplars=exemplars)
        return Labels(
            classes,
            object_class_map={name: name for name in np.unique(classes["train"]).tolist()},
            styles=styles,
            is_pooled=True,
            exemplars=exemplars,
            style_exemplars=get_column("style_exemplars"),
            held_out_class_count=self.source.held_out_class_count,
        )

    @cached_property
    def fingerprint(self) -> str:
        labels, splits = self.labels, self.distinct_splits
        parts = [part for split in splits for part in (self.digests[split], labels.classes[split].tolist())]
        # The built-in data has styles without exemplars. They follow from its class names, so are not hashed.
        if labels.styles and (labels.exemplars or labels.is_pooled):
            for split in splits:
                parts.append(labels.styles[split].tolist())
                parts += [column[split] for column in (labels.exemplars, labels.style_exemplars) if column]
            parts.append(np.array([labels.held_out_class_count]))
        return compute_fingerprint(*parts)

    @cached_property
    def decoded_bytes(self) -> float:
        """The size of the decoded images, estimated from a sample."""
        return sum(
            estimate_bytes(partial(self.source.read_image, split), self.listings[split].image_ids.tolist())
            for split in self.distinct_splits
        )


def uses_all_classes(labeling: str) -> bool:
    return labeling == "imagenet"


def select_subset(
    source: DatasetSource, all_classes: bool, images_per_class: int | None, split: int = 0
) -> Subset:
    """Select up to `images_per_class` images of each object class, or with `all_classes` of each synset.

    A content image and its stylized copies count as one image. A pooled dataset is not limited, and `split`
    selects its version if it has several.
    """
    if isinstance(source, PooledSource):
        return _select_pooled_subset(source, split)
    source.require_subset(all_classes, images_per_class)
    object_class_map, class_names = source.object_class_map, _list_classes(source, all_classes)
    train, val = source.list_images("train", class_names), source.list_images("val", class_names)

    train_classes = set(np.unique(train.classes).tolist())
    object_classes = {object_class for name in train_classes if (object_class := object_class_map[name])}
    if len(object_classes) < 2:
        raise InputError(
            f"{source.path} has training images of {len(object_classes)} object classes, but at least 2 are "
            f"required. {_SUPERCLASS_HINT}"
        )
    val_classes = set(np.unique(val.classes).tolist())
    scored_classes = {
        name for name in val_classes if name in train_classes or object_class_map[name] in object_classes
    }
    if not any(object_class_map[name] for name in scored_classes):
        raise InputError(f"{source.path} has no validation images of its training classes.")

    first_indices, content_ids = _group_by_content(train)
    originals = train[first_indices]
    group_by_class = {name: name if all_classes else str(object_class_map[name]) for name in class_names}
    groups = np.array([group_by_class[name] for name in originals.classes.tolist()])
    # Round-robin over a group's synsets: the first image of each, then the second, and so on.
    ranks_in_class = rank_within_groups(originals.classes, originals.ranks)
    ranks_in_group = rank_within_groups(groups, ranks_in_class, originals.ranks)
    is_selected = (ranks_in_group < (images_per_class or len(train)))[content_ids]

    train, train_digests = _sort_listing(source, "train", train[is_selected])
    val, val_digests = _sort_listing(source, "val", val[np.isin(val.classes, list(scored_classes))])
    listings: dict[Split, ImageListing] = {"train": train, "val": val}
    digests: dict[Split, np.ndarray] = {"train": train_digests, "val": val_digests}
    group_sizes = sorted(Counter(groups.tolist()).items())
    return Subset(
        source,
        listings,
        digests,
        all_classes,
        is_complete=bool(is_selected.all()),
        undersized_classes={name: size for name, size in group_sizes if size < (images_per_class or 0)},
        unvalidated_classes=sorted(object_classes - {object_class_map[name] for name in scored_classes}),
        untrained_classes=sorted(val_classes - scored_classes),
        duplicate_count=check_overlap(source, listings, digests),
    )


def select_validation(source: DatasetSource, all_classes: bool = False) -> tuple[ImageListing, np.ndarray]:
    """Return the validation images and their digests in `Subset` order, including untrained classes."""
    if isinstance(source, PooledSource):
        subset = _select_pooled_subset(source, 0)
        return subset.listings["val"], subset.digests["val"]
    source.require_subset(all_classes, 1)
    listing = source.list_images("val", _list_classes(source, all_classes))
    if not len(listing):
        raise InputError(f"{source.path} has no validation images of an object class. {_SUPERCLASS_HINT}")
    return _sort_listing(source, "val", listing)


def _list_classes(source: DatasetSource, all_classes: bool) -> list[str]:
    return [name for name, object_class in source.object_class_map.items() if all_classes or object_class]


def _select_pooled_subset(source: PooledSource, split: int) -> Subset:
    if (class_count := len(source.object_class_map)) < 2:
        raise InputError(
            f"{source.path} has images of {class_count} shape classes, but at least 2 are required."
        )
    listing = source.list_images("train", source.get_version_classes(split))
    listing, digests = _sort_listing(source, "train", listing)
    return Subset(
        source,
        dict.fromkeys(SPLITS, listing),
        dict.fromkeys(SPLITS, digests),
        includes_all_classes=True,
        is_complete=True,
        undersized_classes={},
        unvalidated_classes=[],
        untrained_classes=[],
    )


def _group_by_content(listing: ImageListing) -> tuple[np.ndarray, np.ndarray]:
    """Return the index of each content image's first copy, and each image's content id."""
    exemplars = np.arange(len(listing)) if listing.exemplars is None else listing.exemplars
    _, first_indices, content_ids = np.unique(exemplars, return_index=True, return_inverse=True)
    return first_indices, content_ids


def _sort_listing(
    source: DatasetSource, split: Split, listing: ImageListing
) -> tuple[ImageListing, np.ndarray]:
    """Return `listing` and its digests, sorted by class and digest, with exemplars renumbered in order."""
    digests = source.get_digests(split, listing.image_ids)
    first_indices, content_ids = _group_by_content(listing)
    # Ties between identical files are broken by the digests of their stylized copies.
    digest_sums = np.zeros(len(first_indices), dtype=np.int64)
    np.add.at(digest_sums, content_ids, digests)
    styles = np.zeros(len(listing)) if listing.styles is None else listing.styles
    order = np.lexsort((content_ids, digest_sums[content_ids], styles, digests, listing.classes))
    listing = listing[order]
    # Cue-conflict exemplars keep their numbers, because the splits depend on their names.
    if listing.exemplars is not None and listing.style_exemplars is None:
        first_indices, content_ids = _group_by_content(listing)
        listing = replace(listing, exemplars=first_indices[content_ids])
    return listing, digests[order]
