"""Rendering each content image in its assigned styles, into an output directory."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from tqdm import tqdm

from texbias.data.stylize_record import RECORD_FILENAME, RecordRow, write_record
from texbias.io.files import require_disk_space
from texbias.io.output import OutputDirectory
from texbias.io.threads import map_threaded, prefetch_map
from texbias.stylize.styles import resize_image
from texbias.stylize.transfer import ImageShape, Stylizer

ImageReader = Callable[[], np.ndarray]


@dataclass(slots=True)
class ContentImage:
    read_image: ImageReader
    stylized_rows: list[RecordRow] = field(default_factory=list)  # each names a style image
    natural_row: RecordRow | None = None
    source_path: str | None = None  # the file to copy as the natural image. None for a pack

    @property
    def rows(self) -> list[RecordRow]:
        return [self.natural_row, *self.stylized_rows] if self.natural_row else self.stylized_rows


def render_images(
    contents: Sequence[ContentImage],
    styles: Mapping[str, ImageReader],
    stylizer: Stylizer,
    output: OutputDirectory,
) -> list[RecordRow]:
    """Write the images that are missing, and then the record."""
    rows = [row for content in contents for row in content.rows]
    missing = {row.file for row in rows if not output.has_file(row.file)}
    if output.is_complete and not missing and output.has_file(RECORD_FILENAME):
        return rows

    # Decode every image first: repairing a corrupt one changes the settings, which invalidates the output.
    shapes: list[ImageShape] = list(map_threaded(lambda content: content.read_image().shape[:2], contents))
    missing_counts = [sum(row.file in missing for row in content.rows) for content in contents]
    byte_count = 3 * float(np.prod(shapes, axis=1) @ missing_counts)
    require_disk_space(output.root, byte_count, "The stylized images")
    style_names = sorted({row.style_image for content in contents for row in content.stylized_rows})
    images = prefetch_map(lambda name: styles[name](), style_names)
    images = tqdm(images, "Styles", total=len(style_names), leave=False, disable=None)
    statistics = {name: stylizer.encode_style(image) for name, image in zip(style_names, images, strict=True)}

    # Batches include the finished images, since rounding can depend on the batch size.
    batches = [
        ([contents[i] for i in batch], [shapes[i] for i in batch])
        for batch in stylizer.group_into_batches(shapes)
        if any(missing_counts[i] for i in batch)
    ]

    def prepare_batch(batch: tuple[list[ContentImage], list[ImageShape]]) -> np.ndarray:
        prepared = []
        for content in batch[0]:
            image = content.read_image()
            if content.natural_row and content.natural_row.file in missing:
                output.write_file(content.natural_row.file, content.source_path or image)
            prepared.append(stylizer.prepare_image(image))
        return np.stack(prepared)

    def iterate_stylized_images() -> Iterator[tuple[str, np.ndarray, ImageShape]]:
        prepared_batches = prefetch_map(prepare_batch, batches)
        for (batch_contents, batch_shapes), prepared in zip(batches, prepared_batches, strict=True):
            pairs = [(i, row) for i, content in enumerate(batch_contents) for row in content.stylized_rows]
            content_indices, stylized_rows = zip(*pairs, strict=True)
            style_statistics = torch.stack([statistics[row.style_image] for row in stylized_rows])
            results = stylizer.apply_styles(prepared, batch_shapes, content_indices, style_statistics)
            for index, row, image in zip(content_indices, stylized_rows, results, strict=True):
                if row.file in missing:
                    yield row.file, image, batch_shapes[index]

    def write_image(item: tuple[str, np.ndarray, ImageShape]) -> None:
        file, image, shape = item
        output.write_file(file, resize_image(image, *shape))

    total = sum(row.file in missing for content in contents for row in content.stylized_rows)
    with output.lock_for_writing(), torch.backends.cudnn.flags(enabled=True, deterministic=True):
        written = prefetch_map(write_image, iterate_stylized_images())
        for _ in tqdm(written, total=total, unit="image", disable=None):
            pass
        write_record(output.root, rows)
    return rows
