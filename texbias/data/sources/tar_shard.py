"""Uncompressed tar files: WebDataset shards, and ImageNet's archives.

The webdataset package only iterates, so this uses tarfile, on which it is built, to find each image's offset.
"""

import json
import tarfile
from collections import defaultdict
from pathlib import Path
from typing import BinaryIO

import numpy as np

from texbias.data.sources.image_files import get_image_suffixes
from texbias.data.sources.shard import Shard, ShardIndex, encode_strings
from texbias.data.sources.synsets import SYNSET_PATTERN
from texbias.errors import InputError

# An archive is padded with zeros to a multiple of its record size, which is 10 kB by default.
_MAX_PADDING_BYTES = 1 << 20

_LABEL_EXTENSIONS, _JSON_LABEL_KEYS = ("cls", "cls.txt", "label"), ("label", "cls")


class TarShard(Shard):
    def __init__(
        self, path: Path, cache: Path | None, start: int = 0, size: int = 0, name: str | None = None
    ) -> None:
        """`start`, `size` and `name` describe an archive that is a member of the one at `path`."""
        super().__init__(path, cache, start)
        self._cache_directory, self._end = cache, start + (size or path.stat().st_size)
        stem = Path(name or path).stem
        self.class_name = stem if SYNSET_PATTERN.fullmatch(stem) else ""

    def list_class_archives(self) -> list["TarShard"]:
        """Return the archive of each synset in ImageNet's training archive, and [] for any other."""
        with self.convert_exceptions(), self.path.open("rb") as file:
            with tarfile.open(fileobj=file, mode="r:") as archive:
                if not next((member.name for member in archive if _is_visible(member)), "").endswith(".tar"):
                    return []
            members = self._list_members(file)
        shards = [TarShard(self.path, self._cache_directory, m.offset_data, m.size, m.name) for m in members]
        for member, shard in zip(members, shards, strict=True):
            if not shard.class_name:
                raise InputError(f"{self.path} contains {member.name}. Expected only <synset>.tar archives.")
        return shards

    def scan(self) -> ShardIndex:
        samples: dict[str, dict[str, tarfile.TarInfo]] = defaultdict(dict)
        images, labels, suffixes = list[tarfile.TarInfo](), list[str](), get_image_suffixes()
        with self.path.open("rb") as file:
            for member in self._list_members(file):
                # In a WebDataset, the files of a sample have the same path up to the first dot of the name.
                extension = member.name.rpartition("/")[2].partition(".")[2]
                sample = samples[member.name.removesuffix(extension)]
                if sample.setdefault(extension.lower(), member) is not member:
                    raise InputError(f"{self.path} contains {member.name} twice.")
            for key, sample in samples.items():
                members = [
                    tar_member
                    for name, tar_member in sample.items()
                    if f".{name.rpartition('.')[2]}" in suffixes
                ]
                label = self.class_name or _read_label(file, sample)
                if label and not self.class_name and len(members) != 1:
                    raise InputError(
                        f"The sample {key.removesuffix('.')} in {self.path} has {len(members)} images in a "
                        f"format that Pillow reads, among {', '.join(sample)}. Expected one."
                    )
                images += members
                labels += [label] * len(members)
        if not images:
            raise InputError(f"{self.path} contains no images{self.class_name and f' of {self.class_name}'}.")
        return {
            "names": encode_strings([member.name for member in images]),
            "labels": encode_strings(labels),
            "offsets": np.array([member.offset_data for member in images]),
            "sizes": np.array([member.size for member in images]),
        }

    def _list_members(self, file: BinaryIO) -> list[tarfile.TarInfo]:
        file.seek(self.start)
        with tarfile.open(fileobj=file, mode="r:") as archive:
            members, end_offset = archive.getmembers(), archive.offset
        # tarfile takes a missing, invalid or zeroed header for the end of the archive.
        file.seek(end_offset)
        padding_bytes = self._end - end_offset
        if not tarfile.BLOCKSIZE <= padding_bytes <= _MAX_PADDING_BYTES or file.read(padding_bytes).strip(
            b"\0"
        ):
            raise ValueError(f"expected a header or the end of the archive at byte {end_offset:,}")
        if link := next(
            (
                tar_member
                for tar_member in members
                if tar_member.islnk() or tar_member.issym() or tar_member.issparse()
            ),
            None,
        ):
            raise InputError(
                f"{link.name} in {self.path} is a link or a sparse file. Extract the archive, or create it "
                "with `tar --dereference --hard-dereference`."
            )
        return list(filter(_is_visible, members))


def _is_visible(member: tarfile.TarInfo) -> bool:
    """Excludes hidden files, and the metadata of macOS and WebDataset."""
    parts = member.name.split("/")
    is_hidden = any(part.startswith((".", "__MACOSX")) and part not in (".", "..") for part in parts)
    return member.isreg() and not is_hidden and not (parts[0].startswith("__") and parts[0].endswith("__"))


def _read_label(file: BinaryIO, sample: dict[str, tarfile.TarInfo]) -> str:
    """Return the label of a WebDataset sample, or "" if it has none."""
    extension = next((name for name in (*_LABEL_EXTENSIONS, "json") if name in sample), None)
    if extension is None:
        return ""
    file.seek(sample[extension].offset_data)
    text = file.read(sample[extension].size).decode()
    if extension != "json":
        return text.strip()
    metadata = json.loads(text)
    labels = (metadata.get(key) for key in _JSON_LABEL_KEYS if isinstance(metadata, dict))
    return next((str(label) for label in labels if isinstance(label, int | str)), "")
