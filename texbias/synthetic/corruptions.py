"""ImageNet-C's 19 corruptions at 5 severities (Hendrycks & Dietterich 2019), for any dataset."""

import io
import itertools
import os
from pathlib import Path
from types import ModuleType

import numpy as np
from PIL import Image, ImageOps

from texbias.data.sampling.splits import SPLIT_COUNT, rank_within_groups
from texbias.data.sources.class_splits import select_split_classes
from texbias.data.sources.decode import MAX_SIDE
from texbias.data.sources.layouts import open_source
from texbias.data.sources.pools import SEVERITIES, VERSION_CLASS_COUNT, PooledSource
from texbias.data.sources.source import DatasetSource, ImageListing
from texbias.errors import InputError
from texbias.io.digests import compute_digest, compute_fingerprint, format_digest
from texbias.io.files import require_disk_space
from texbias.io.markers import CORRUPTED_MARKER
from texbias.io.output import OutputDirectory
from texbias.io.threads import map_threaded

MIN_RESOLUTION = 32

# The mean JPEG size of a corrupted photo. Noise increases it, and blur reduces it.
_BYTES_PER_PIXEL = 0.4


def generate_corruptions(
    source: str | Path,
    output: str | Path,
    class_count: int = SPLIT_COUNT * VERSION_CLASS_COUNT,
    images_per_class: int = 50,
    resolution: int = 224,
    seed: int = 0,
    worker_count: int | None = None,
) -> int:
    """Write the missing files of ImageNet-C's layout, and return the total number of files."""
    source, output = (Path(path).expanduser().absolute() for path in (source, output))
    if not MIN_RESOLUTION <= resolution <= MAX_SIDE:
        raise InputError(
            f"Corruptions require a resolution from {MIN_RESOLUTION} to {MAX_SIDE}, not {resolution}."
        )
    dataset = open_source(source, validation_only=True)
    listing = _select_source_images(dataset, class_count, images_per_class)
    # The content digest names a file and seeds its corruptions, so duplicates within a class are merged.
    digests = map(format_digest, dataset.get_digests("val", listing.image_ids).tolist())
    keys = zip(listing.classes.tolist(), digests, strict=True)
    image_ids = dict(zip(keys, listing.image_ids.tolist(), strict=True))
    settings = {
        "classes": class_count,
        "images_per_class": images_per_class,
        "resolution": resolution,
        "seed": seed,
        "source": compute_fingerprint(*sorted(image_ids)),
    }
    directory = OutputDirectory(output, CORRUPTED_MARKER, settings, input_directories=[source])
    levels = list(itertools.product(_import_imagecorruptions().get_corruption_names("all"), SEVERITIES))

    def list_missing_levels(key: tuple[str, str]) -> list[tuple[str, int]]:
        return [level for level in levels if not directory.has_file(_get_relative_path(*key, *level))]

    missing = {key: missing_levels for key in image_ids if (missing_levels := list_missing_levels(key))}
    if directory.is_complete and not missing:
        return len(levels) * len(image_ids)
    estimated_bytes = _BYTES_PER_PIXEL * resolution**2 * sum(map(len, missing.values()))
    require_disk_space(output, estimated_bytes, "Corrupting the images")

    def read_center_crop(image_id: str | int) -> np.ndarray:
        """The center crop, as in validation."""
        image = Image.fromarray(dataset.read_image("val", image_id))
        return np.asarray(ImageOps.fit(image, (resolution, resolution), bleed=(1 - 224 / 256) / 2))

    # Fail on an unreadable image now, not hours later.
    for _ in map_threaded(read_center_crop, [image_ids[key] for key in missing]):
        pass

    from joblib import Parallel, cpu_count, delayed
    from tqdm import tqdm

    # The library uses NumPy's global generator, so the workers are processes. They write no files, so an
    # orphaned worker cannot interfere with the next command.
    parallel = Parallel(min(worker_count or cpu_count(), len(missing) or 1), return_as="generator_unordered")
    with directory.lock_for_writing():
        jobs = (
            delayed(_encode_corruptions)(read_center_crop(image_ids[key]), *key, missing[key], seed)
            for key in missing
        )
        completed_count = len(image_ids) - len(missing)
        results = parallel(jobs)
        for files in tqdm(results, initial=completed_count, total=len(image_ids), unit="image", disable=None):
            for file, content in files.items():
                directory.write_file(file, content)
    return len(levels) * len(image_ids)


def _select_source_images(source: DatasetSource, max_class_count: int, images_per_class: int) -> ImageListing:
    if isinstance(source, PooledSource):
        raise InputError(f"{source.path} has no validation images of its own to corrupt.")
    listing = source.list_images("val", list(source.object_class_map))
    if listing.styles is not None and "natural" in listing.styles:
        listing = listing[listing.styles == "natural"]
    class_count = min(max_class_count, len(np.unique(listing.classes)))
    if class_count < 3 or images_per_class < 1:
        raise InputError(
            f"The options select {class_count} classes from {source.path}, with up to {images_per_class} "
            "validation images each. The texture task holds out 2 classes, so it needs images of 3."
        )
    listing = listing[np.isin(listing.classes, select_split_classes(listing.classes, class_count, 0))]
    return listing[rank_within_groups(listing.classes, listing.ranks) < images_per_class]


def _import_imagecorruptions() -> ModuleType:
    try:
        import imagecorruptions
    except ImportError as error:
        raise InputError(
            f"Corruptions need texbias's `corruptions` extra, which does not import ({error}). "
            "See docs/data.md."
        ) from None
    return imagecorruptions


def _get_relative_path(class_name: str, digest: str, corruption: str, severity: int) -> str:
    return f"{corruption}/{severity}/{class_name}/{digest}.JPEG"


def _encode_corruptions(
    pixels: np.ndarray, class_name: str, digest: str, levels: list[tuple[str, int]], seed: int
) -> dict[str, bytes]:
    files = {}
    for corruption, severity in levels:
        file_seed = compute_digest(os.fsencode(f"{seed}/{digest}/{corruption}/{severity}")) % 2**31
        corrupted, content = _apply_corruption(pixels, corruption, severity, file_seed), io.BytesIO()
        Image.fromarray(corrupted).save(content, "JPEG", quality=85)
        files[_get_relative_path(class_name, digest, corruption, severity)] = content.getvalue()
    return files


def _apply_corruption(pixels: np.ndarray, corruption: str, severity: int, seed: int) -> np.ndarray:
    np.random.seed(seed)
    # These two corruptions do not use the global generator.
    options = {"seed": seed} if corruption in ("impulse_noise", "glass_blur") else {}
    while True:
        try:
            with np.errstate(invalid="raise" if corruption == "spatter" else "warn"):
                return _import_imagecorruptions().corrupt(pixels, severity, corruption, **options)
        except FloatingPointError:
            # On a small image the spatter mask can be empty. The library then divides by 0 and returns black.
            continue
