"""A dataset's images together with stylized copies, on which the labeling schemes train."""

from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np

from texbias.config.fields import parse_field
from texbias.data.sampling.subset import select_subset
from texbias.data.sources.decode import decode_image
from texbias.data.sources.layouts import open_source
from texbias.data.sources.source import SPLITS
from texbias.data.sources.stylized import NATURAL_STYLE
from texbias.data.stylize_record import RecordRow
from texbias.errors import InputError, suggest_names
from texbias.io.digests import compute_file_digests, compute_fingerprint
from texbias.io.markers import STYLIZED_MARKER
from texbias.io.output import OutputDirectory
from texbias.stylize.originals import SourceImage, casefold_name, list_source_images
from texbias.stylize.render import ContentImage, render_images
from texbias.stylize.settings import validate_ranges
from texbias.stylize.styles import clamp_shorter_side, list_style_files
from texbias.stylize.transfer import Stylizer

STYLE_CLASS_MODES = ("one", "folders", "images")


def stylize(
    source: str | Path,
    styles: str | Path,
    output: str | Path,
    stylizer: Stylizer,
    *,
    seed: int = 0,
    images_per_class: int | str | None = None,
    every_class: bool = False,
    style_classes: str = "one",
    natural: bool = True,
    style_size: int | None = None,
) -> list[RecordRow]:
    """Write the missing `output/<split>/<class>/<style>/<stem>.png` files, and return the record of all."""
    source, styles, output = (Path(path).expanduser().absolute() for path in (source, styles, output))
    seed, max_per_class = parse_field("seed", seed), parse_field("images_per_class", images_per_class)
    validate_ranges(style_size=(style_size, 16, 2048))
    style_size = style_size or stylizer.weights.training_image_size
    files = list_style_files(styles)
    digests = compute_file_digests(files, None)
    # Sorted by digest, so that renaming a style image changes no output image.
    names = [Path(files[i]).relative_to(styles).as_posix() for i in np.argsort(digests, kind="stable")]
    style_groups = _group_style_images(names, style_classes, styles)
    subset = select_subset(open_source(source), every_class, max_per_class)
    source_images = [
        image
        for split in SPLITS
        for image in list_source_images(subset.source, split, subset.listings[split], subset.digests[split])
    ]
    natural_paths = [_format_output_path(image, NATURAL_STYLE) for image in source_images]
    settings = stylizer.settings | {
        "seed": seed,
        "images_per_class": max_per_class or "all",
        "every_class": every_class,
        "style_classes": style_classes,
        "natural": natural,
        "style_size": style_size,
        "styles": compute_fingerprint(np.sort(digests), names),
        "source": subset.fingerprint,
        "file_names": compute_fingerprint(natural_paths),
    }
    output_directory = OutputDirectory(output, STYLIZED_MARKER, settings, input_directories=[source, styles])
    contents = [_create_content_image(image, style_groups, seed, natural) for image in source_images]
    style_readers = {name: partial(_read_style_image, styles / name, style_size) for name in names}
    return render_images(contents, style_readers, stylizer, output_directory)


def _read_style_image(file: Path, size: int) -> np.ndarray:
    return clamp_shorter_side(decode_image(str(file)), size)


def _group_style_images(names: list[str], mode: str, directory: Path) -> dict[str, list[str]]:
    if mode not in STYLE_CLASS_MODES:
        raise InputError(f"--style-classes cannot be {mode!r}.{suggest_names(mode, STYLE_CLASS_MODES)}")
    if mode == "one":
        return {"stylized": names}
    style_groups: dict[str, list[str]] = defaultdict(list)
    paths_by_class = {NATURAL_STYLE: "the natural images"}
    for name in names:
        if mode == "folders" and "/" not in name:
            raise InputError(f"{directory / name} has no style class: it is not in a subdirectory.")
        relative_path = name.partition("/")[0] if mode == "folders" else name
        style = relative_path if mode == "folders" else Path(name).stem
        if (existing := paths_by_class.setdefault(casefold_name(style), relative_path)) != relative_path:
            raise InputError(f"{directory / relative_path} would share a style class with {existing}.")
        style_groups[style].append(name)
    return dict(sorted(style_groups.items()))


def _format_output_path(image: SourceImage, style: str) -> str:
    suffix = Path(image.item).suffix if style == NATURAL_STYLE and isinstance(image.item, str) else ".png"
    return f"{image.split}/{image.class_name}/{style}/{image.stem}{suffix}"


def _create_content_image(
    image: SourceImage, style_groups: dict[str, list[str]], seed: int, natural: bool
) -> ContentImage:
    def create_row(style: str, style_image: str) -> RecordRow:
        path = _format_output_path(image, style)
        return RecordRow(path, image.split, image.class_name, style, image.name, style_image)

    return ContentImage(
        image.read_image,
        stylized_rows=[
            create_row(style, names[image.compute_seeded_hash(seed, style) % len(names)])
            for style, names in style_groups.items()
        ],
        natural_row=create_row(NATURAL_STYLE, "") if natural else None,
        source_path=image.item if isinstance(image.item, str) else None,
    )
