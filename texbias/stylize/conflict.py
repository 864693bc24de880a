"""Cue-conflict stimuli from a dataset's validation images, in the design of Geirhos et al. (2019)."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path

import numpy as np

from texbias.config.fields import parse_field
from texbias.data.sampling.subset import select_validation
from texbias.data.sources.layouts import open_source
from texbias.data.sources.stimulus_names import select_exemplar_template
from texbias.data.stylize_record import RecordRow
from texbias.errors import InputError
from texbias.io.digests import compute_fingerprint
from texbias.io.markers import CONFLICT_MARKER
from texbias.io.output import OutputDirectory
from texbias.stylize.originals import SourceImage, list_source_images
from texbias.stylize.render import ContentImage, render_images
from texbias.stylize.settings import validate_ranges
from texbias.stylize.transfer import Stylizer

# The exemplars per class in Geirhos's set, and its number of stimuli whose two classes differ.
SHAPE_EXEMPLAR_COUNT, TEXTURE_EXEMPLAR_COUNT, DEFAULT_STIMULUS_COUNT = 10, 3, 1200


def make_stimuli(
    source: str | Path,
    output: str | Path,
    stylizer: Stylizer,
    *,
    seed: int = 0,
    count: int = DEFAULT_STIMULUS_COUNT,
) -> list[RecordRow]:
    """Write the missing `output/<shape>/<shape><i>-<texture><j>.png` files, and return the record of all."""
    source, output = (Path(path).expanduser().absolute() for path in (source, output))
    seed = parse_field("seed", seed)
    validate_ranges(count=(count, 1, 10**7))
    shapes, textures = _select_exemplars(source, seed)
    name_template = select_exemplar_template([name.lower() for name in shapes])
    shape_images = [image for images in shapes.values() for image in images]
    texture_images = [image for images in textures.values() for image in images]
    exemplars = shape_images + texture_images
    digests, names = np.array([image.digest for image in exemplars]), [image.name for image in exemplars]
    settings = stylizer.settings | {
        "seed": seed,
        "count": count,
        "source": compute_fingerprint(digests, names),
    }
    output_directory = OutputDirectory(output, CONFLICT_MARKER, settings, input_directories=[source])
    contents = {image.name: ContentImage(partial(_read_center_square, image)) for image in shape_images}
    exemplar_counts = {name: (len(shapes[name]), len(textures[name])) for name in shapes}
    for shape, i, texture, j in pair_exemplars(exemplar_counts, count, seed):
        file = f"{shape}/{name_template.format(shape, i + 1)}-{name_template.format(texture, j + 1)}.png"
        content = shapes[shape][i].name
        row = RecordRow(file, "val", shape, texture, content, textures[texture][j].name)
        contents[content].stylized_rows.append(row)
    styles = {image.name: partial(_read_center_square, image) for image in texture_images}
    return render_images(list(contents.values()), styles, stylizer, output_directory)


def _select_exemplars(
    source: Path, seed: int
) -> tuple[dict[str, list[SourceImage]], dict[str, list[SourceImage]]]:
    """Return each object class's shape exemplars and texture exemplars, which are disjoint."""
    dataset = open_source(source, validation_only=True)
    images_by_class: dict[str, dict[int, SourceImage]] = defaultdict(dict)
    for image in list_source_images(dataset, "val", *select_validation(dataset)):
        images_by_class[str(dataset.object_class_map[image.class_name])][image.digest] = image
    _validate_class_names(sorted(images_by_class), source)
    shapes, textures = {}, {}
    for name in sorted(images_by_class):
        images = list(images_by_class[name].values())
        images.sort(key=lambda image: image.compute_seeded_hash(seed, "exemplar"))
        if len(images) < 4:
            raise InputError(
                f"{source} has {len(images)} distinct validation images of {name}. Stimuli need 4 of each "
                "class: two for shapes and two for textures."
            )
        texture_count = min(TEXTURE_EXEMPLAR_COUNT, len(images) // 2)
        textures[name], shapes[name] = images[:texture_count], images[texture_count:][:SHAPE_EXEMPLAR_COUNT]
    return shapes, textures


def _validate_class_names(classes: list[str], source: Path) -> None:
    if len(classes) < 2:
        raise InputError(f"{source} has validation images of one object class, and stimuli need 2.")
    seen: dict[str, str] = {}
    for name in classes:
        if (first_name := seen.setdefault(name.lower(), name)) != name:
            raise InputError(f"The classes {name!r} and {first_name!r} differ only in case. Rename one.")


def pair_exemplars(
    exemplar_counts: Mapping[str, tuple[int, int]], count: int, seed: int
) -> Iterator[tuple[str, int, str, int]]:
    """Yield (shape class, shape index, texture class, texture index) for each stimulus.

    `exemplar_counts` maps a class to its numbers of shape and texture exemplars. The classes form a cycle,
    and each round pairs every class with the one at a fixed offset. So each class is a texture as often as
    a shape, even if there are too many classes for all pairs to occur.
    """
    class_cycle = np.random.default_rng(seed).permutation(sorted(exemplar_counts)).tolist()
    other_class_count = len(class_cycle) - 1
    round_count = max(math.ceil(count / len(class_cycle)), 2 * SHAPE_EXEMPLAR_COUNT)
    if round_count > other_class_count:
        round_count += -round_count % other_class_count  # every pair of classes equally often
    shape_uses, texture_uses = Counter[tuple[str, int]](), Counter[tuple[str, int]]()
    unused_pairs: dict[tuple[str, str], list[tuple[int, int]]] = {}
    max_round_count = other_class_count * SHAPE_EXEMPLAR_COUNT * TEXTURE_EXEMPLAR_COUNT
    for round_index in range(min(round_count, max_round_count)):
        for index, shape in enumerate(class_cycle):
            texture = class_cycle[(index + 1 + round_index % other_class_count) % len(class_cycle)]
            if round_index < other_class_count:
                index_ranges = range(exemplar_counts[shape][0]), range(exemplar_counts[texture][1])
                unused_pairs[shape, texture] = list(itertools.product(*index_ranges))
            if candidates := unused_pairs[shape, texture]:
                *_, i, j = min((shape_uses[shape, i], texture_uses[texture, j], i, j) for i, j in candidates)
                candidates.remove((i, j))
                shape_uses[shape, i] += 1
                texture_uses[texture, j] += 1
                yield shape, i, texture, j


def _read_center_square(source_image: SourceImage) -> np.ndarray:
    """Stimuli are resized without a crop, which would distort a non-square image."""
    image = source_image.read_image()
    side = min(image.shape[:2])
    top, left = ((length - side) // 2 for length in image.shape[:2])
    return image[top : top + side, left : left + side]
