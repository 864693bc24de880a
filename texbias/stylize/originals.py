"""The images of a dataset that are to be stylized, each with a unique name."""

import unicodedata
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from texbias.data.sources.pools import PooledSource
from texbias.data.sources.source import DatasetSource, ImageListing, Split
from texbias.errors import InputError
from texbias.io.digests import compute_digest, format_digest


@dataclass(frozen=True, slots=True)
class SourceImage:
    source: DatasetSource
    split: Split
    item: str | int
    class_name: str
    stem: str
    digest: int

    @property
    def name(self) -> str:
        return f"{self.split}/{self.class_name}/{self.stem}"

    def read_image(self) -> np.ndarray:
        return self.source.read_image(self.split, self.item)

    def compute_seeded_hash(self, seed: int, purpose: str) -> int:
        """Return a pseudorandom number that depends on the file's content, not its name or other files."""
        return compute_digest(f"{seed} {self.digest} {purpose}".encode(errors="surrogateescape"))


def list_source_images(
    source: DatasetSource, split: Split, listing: ImageListing, digests: np.ndarray
) -> list[SourceImage]:
    if isinstance(source, PooledSource) or listing.exemplars is not None:
        raise InputError(f"The images of {source.path} already have style classes. Give the natural dataset.")
    items, classes = listing.image_ids.tolist(), listing.classes.tolist()
    # A pack stores only a hash of each file's name.
    stems = [
        Path(item).stem if isinstance(item, str) else format_digest(rank)
        for item, rank in zip(items, listing.ranks.tolist(), strict=True)
    ]
    keys = [(name, casefold_name(stem)) for name, stem in zip(classes, stems, strict=True)]
    counts, used_keys, images = Counter(keys), set(keys), []
    for item, name, stem, key, digest in zip(items, classes, stems, keys, digests.tolist(), strict=True):
        if counts[key] > 1:
            stem = f"{stem[:50]}_{format_digest(digest)[:8]}"
            while (name, casefold_name(stem)) in used_keys:
                stem_digest = compute_digest(stem.encode(errors="surrogateescape"))
                stem = f"{stem[:-8]}{format_digest(stem_digest)[:8]}"
            used_keys.add((name, casefold_name(stem)))
        images.append(SourceImage(source, split, item, name, stem, digest))
    return images


def casefold_name(name: str) -> str:
    """Return a key that is equal for names that a macOS or Windows file system treats as equal."""
    return unicodedata.normalize("NFC", name).casefold()
