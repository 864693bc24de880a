"""The notes that a command prints about a dataset before it uses the images."""

from collections.abc import Iterator

from texbias.data.sampling.subset import Subset
from texbias.data.sources.shard_source import ShardSource
from texbias.data.sources.source import DatasetSource


def describe_subset(subset: Subset) -> Iterator[str]:
    yield from describe_unmapped_classes(subset.source, subset.includes_all_classes)
    if subset.duplicate_count:
        counts = f"{subset.duplicate_count:,} of {len(subset.listings['val']):,}"
        yield f"also among the training images: {counts} validation images"
    source, listing = subset.source, subset.listings["train"]
    if isinstance(source, ShardSource) and (
        count := source.count_reencoded_images("train", listing.image_ids)
    ):
        counts = f"{count:,} of {len(listing):,}"
        yield f"encoded again by FFCV's writer, which alters texture: {counts} training images"


def describe_unmapped_classes(source: DatasetSource, all_classes: bool) -> Iterator[str]:
    """Yield one line about the synsets that have no superclass, if there are any."""
    if names := [name for name, superclass in source.object_class_map.items() if not superclass]:
        effect = "not in val_accuracy" if all_classes else "excluded unless labeling=imagenet"
        counts = f"{len(names):,} of {len(source.object_class_map):,}"
        yield f"in none of the 16 superclasses, so {effect}: {counts} classes, such as {names[0]}"
