"""The 17 datasets of model-vs-human (Geirhos et al. 2021), and the directory layout of its toolbox."""

import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from texbias.data.sources.image_files import iterate_image_files
from texbias.data.sources.synsets import SUPERCLASSES
from texbias.errors import InputError, suggest_names

CATEGORIES = SUPERCLASSES
DOWNLOAD_NAME, IMAGES_DIRECTORY, DECISIONS_DIRECTORY = "human-benchmark", "datasets", "raw-data"

# The condition of every image in a dataset that has no distortion levels.
ONLY_CONDITION = "all"


@dataclass(frozen=True)
class BenchmarkDataset:
    people_count: int
    people_fingerprint: str  # of the published decisions, from `group_people`
    level_name: str = ""  # the quantity that the conditions vary
    conditions: tuple[str, ...] = (ONLY_CONDITION,)  # from the weakest distortion to the strongest
    scored_slice: slice = slice(None)  # excludes undistorted images, and those on which people are at chance

    @property
    def scored_conditions(self) -> tuple[str, ...]:
        return self.conditions[self.scored_slice]


def _define_levels(fingerprint: str, level_name: str, conditions: str, scored_count: int) -> BenchmarkDataset:
    return BenchmarkDataset(4, fingerprint, level_name, tuple(conditions.split()), slice(1, 1 + scored_count))


def _define_eidolon(fingerprint: str, coherence: int, scored_count: int) -> BenchmarkDataset:
    conditions = " ".join(f"{2**exponent}-{coherence}-10" for exponent in range(8))
    return _define_levels(fingerprint, "Reach", conditions, scored_count)


DATASETS = {
    "colour": _define_levels("036af45f40c608ad", "Colour or greyscale", "cr bw", 1),
    "false-colour": _define_levels("3af51ab38980c99a", "True or opponent colour", "true false", 1),
    "power-equalisation": _define_levels("0f9390f92336fa5c", "Original or equalised", "0 pow", 1),
    "contrast": _define_levels("5c96bf5e81e80150", "Contrast (%)", "c100 c50 c30 c15 c10 c05 c03 c01", 5),
    "uniform-noise": _define_levels(
        "65b209dd38084a33", "Noise width", "0.00 0.03 0.05 0.10 0.20 0.35 0.60 0.90", 5
    ),
    "low-pass": _define_levels("03b2622133642daf", "Filter standard deviation", "0 1 3 5 7 10 15 40", 5),
    "high-pass": _define_levels(
        "bcf7f042fb5638e0", "Filter standard deviation", "inf 3 1.5 1 0.7 0.55 0.45 0.4", 4
    ),
    "phase-scrambling": _define_levels("6b4d0a91f524f1e0", "Noise width (°)", "0 30 60 90 120 150 180", 4),
    "rotation": _define_levels("3f56ea53415589ae", "Angle (°)", "0 90 180 270", 3),
    "eidolonI": _define_eidolon("5047b65d15a5f7ec", 10, 5),
    "eidolonII": _define_eidolon("e477fc497059a231", 3, 4),
    "eidolonIII": _define_eidolon("7f76af3275013c85", 0, 3),
    "sketch": BenchmarkDataset(7, "7a283ad58f57cb9b"),
    "stylized": BenchmarkDataset(5, "09e8d63c99405ad2"),
    "edge": BenchmarkDataset(10, "3dc5e0c4ecbb2a7c"),
    "silhouette": BenchmarkDataset(10, "053c02bc92366d3d"),
    "cue-conflict": BenchmarkDataset(10, "66026265bc01c6b4"),
}


def parse_dataset_names(names: str | Iterable[str] | None) -> list[str]:
    """Return `names` in the order of `DATASETS`. In text, commas or plus signs separate them."""
    names = re.split(r"[,+]", names) if isinstance(names, str) else names or ()
    requested_names = [name.strip() for name in names]
    for name in requested_names:
        if name not in DATASETS:
            raise InputError(f"The human benchmark has no dataset {name!r}.{suggest_names(name, DATASETS)}")
    return [name for name in DATASETS if name in requested_names]


def parse_image_id(image_name: str) -> str:
    """Remove the directory, the suffix, and the prefix that differs between observers."""
    *prefix, last = re.split(r"[/\\]", image_name)[-1].split("_")
    last = last.rpartition(".")[0] or last
    return f"{prefix[-1]}_{last}" if prefix and prefix[-1].startswith("n0") else last


def get_default_directory() -> Path:
    """Return TEXBIAS_HUMAN_BENCHMARK, or else the directory that `texbias fetch` writes by default."""
    import pooch

    path = os.environ.get("TEXBIAS_HUMAN_BENCHMARK")
    return Path(path).expanduser() if path else Path(pooch.os_cache("texbias"), DOWNLOAD_NAME)


def find_image_directories(root: Path) -> dict[str, Path]:
    """Return the directory of each dataset that has images under `root`, which may be one dataset's own."""
    directories = {}
    for name in DATASETS:
        candidates = [root / IMAGES_DIRECTORY / name, root / "stimuli" / name, root / name]
        for directory in filter(Path.is_dir, [*candidates, *[root] * (root.resolve().name == name)]):
            if next(iterate_image_files(directory, strict=False), None):
                directories[name] = directory
                break
    return directories


def list_image_paths(directory: Path, image_ids: Sequence[str]) -> list[str]:
    """Return the path of each of `image_ids` in one dataset's `directory`."""
    if (session_directory := directory / "dnn" / "session-1").is_dir():
        directory = session_directory
    paths: dict[str, str] = {}
    for path in iterate_image_files(directory.absolute(), strict=False):
        if (other_path := paths.setdefault(parse_image_id(path), path)) != path:
            raise InputError(f"{other_path} and {path} have the same image ID. Remove one of them.")
    require_image_ids(str(directory), paths, image_ids)
    return [paths[image_id] for image_id in image_ids]


def require_image_ids(owner: str, actual_ids: Collection[str], expected_ids: Sequence[str]) -> None:
    if missing_ids := sorted(set(expected_ids).difference(actual_ids)):
        raise InputError(
            f"{owner} lacks {len(missing_ids):,} of the {len(expected_ids):,} images that the people saw, "
            f"such as {missing_ids[0]}."
        )


def select_datasets(available: Mapping[str, object], requested: Sequence[str], location: str) -> list[str]:
    """Return `requested`, or by default all of `available`. `location` describes what was searched."""
    missing_names = [name for name in requested if name not in available]
    if missing_names or not available:
        raise InputError(
            f"Cannot find {location} for {', '.join(missing_names) or 'any dataset of the human benchmark'}. "
            f"`texbias fetch {DOWNLOAD_NAME}` downloads the images and the people's decisions."
        )
    return [name for name in DATASETS if name in (requested or available)]
