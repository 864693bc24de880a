"""FFCV files with an `RGBImageField` and an `IntField`, as ffcv-imagenet writes them."""

import numpy as np
from PIL import Image

from texbias.data.sources.decode import limit_image_size
from texbias.data.sources.pack import MANIFEST_FILENAME, PACK_COLUMNS, require_ffcv
from texbias.data.sources.shard import Shard, ShardIndex, encode_strings
from texbias.errors import InputError
from texbias.io.digests import compute_digest


class BetonShard(Shard):
    """It stores neither the names nor the bytes of the original files, but pixels or a new JPEG encoding."""

    def scan(self) -> ShardIndex:
        require_ffcv()
        from ffcv.fields import IntField, RGBImageField
        from ffcv.fields.rgb_image import IMAGE_MODES
        from ffcv.reader import Reader

        reader = Reader(str(self.path))
        if set(PACK_COLUMNS) <= set(reader.field_names):
            raise InputError(
                f"{self.path} is part of a pack. Pass the pack's directory. If that has no "
                f"{MANIFEST_FILENAME}, the pack is damaged: copy it or write it again."
            )
        fields = zip(reader.handlers.values(), reader.metadata.dtype.names, strict=True)
        columns = {type(handler): reader.metadata[name] for handler, name in fields}
        if len(reader.handlers) != 2 or columns.keys() != {RGBImageField, IntField}:
            raise InputError(
                f"{self.path} has the fields {', '.join(reader.field_names)}. Expected an RGBImageField and "
                "an IntField, as ffcv-imagenet writes."
            )
        images, allocations = columns[RGBImageField], np.sort(reader.alloc_table, order="ptr")
        # The allocation table is written last, at the end of the file.
        if not np.array_equal(allocations["ptr"], np.sort(images["data_ptr"])) or not len(images):
            raise ValueError(f"its allocation table does not list its {reader.num_samples:,} images")
        is_raw = images["mode"] == IMAGE_MODES["raw"]
        return {
            "names": encode_strings([""] * len(images)),
            "labels": columns[IntField].astype(bytes),
            "offsets": images["data_ptr"].astype(np.int64),
            "sizes": allocations["size"][np.searchsorted(allocations["ptr"], images["data_ptr"])],
            "raw_widths": np.where(is_raw, images["width"], 0),  # 0 for a JPEG
        }

    def read_image(self, row: int) -> np.ndarray:
        if not (width := self.index["raw_widths"][row]):
            return super().read_image(row)
        pixels = np.frombuffer(self.read_file(row), np.uint8).reshape(-1, width, 3)
        return np.asarray(limit_image_size(Image.fromarray(pixels)))

    def compute_digests(self, rows: np.ndarray) -> list[int]:
        """Raw bytes alone do not determine an image's shape."""
        widths = self.index["raw_widths"]
        return [compute_digest(b"%d " % widths[row] + self.read_file(row)) for row in rows.tolist()]
