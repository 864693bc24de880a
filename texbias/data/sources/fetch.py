"""Downloads a dataset, verifies its checksum and writes a directory for `--data` or `--stimuli`."""

import os
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from texbias.data.sources import human_benchmark
from texbias.data.sources.benchmark_decisions import read_people
from texbias.data.sources.stimuli import find_stimuli
from texbias.errors import InputError, suggest_names
from texbias.io.files import populate_directory_once, stage_atomic_write

_GEIRHOS_COMMIT = "ccd0c01d42c0a8a834e90ec141e7f24fa915dc23"
_TOOLBOX_IMAGES_URL = "https://github.com/bethgelab/model-vs-human/releases/download/v0.1"
_TOOLBOX_DECISIONS_URL = "https://raw.githubusercontent.com/bethgelab/model-vs-human/79ed7cd1d9ac3a114e71b6638f0a98bdd627316c/raw-data"

# GitHub does not guarantee stable archive bytes, so the extracted images are verified instead.
GEIRHOS_FINGERPRINT = "c48c8f026407b1d1"


@dataclass(frozen=True)
class DownloadSpec:
    url: str
    checksum: str | None
    unpack: Callable[[Path, Path], None]  # (archive, output directory that does not exist yet)
    extra_files: tuple[tuple[str, str | None], ...] = ()  # (URL, checksum) of files that `unpack` also reads

    # (directory of the extracted archive, output directory). torchvision verifies the files.
    convert: Callable[[Path, Path], None] | None = None


def extract_zip_directory(member_directory: str, archive: Path, output_directory: Path) -> None:
    with zipfile.ZipFile(archive) as zip_file:
        members = [name for name in zip_file.namelist() if name.startswith(member_directory + "/")]
        zip_file.extractall(archive.parent, members)
    (archive.parent / member_directory).rename(output_directory)


def unpack_stimuli(archive: Path, output_directory: Path) -> None:
    member_directory = f"texture-vs-shape-{_GEIRHOS_COMMIT}/stimuli/style-transfer-preprocessed-512"
    extract_zip_directory(member_directory, archive, output_directory)
    if find_stimuli(output_directory).fingerprint != GEIRHOS_FINGERPRINT:
        raise ValueError("the images do not match their checksum")


def unpack_cifar(dataset_type: Any, archive: Path, output_directory: Path) -> None:
    from torchvision.datasets.utils import extract_archive

    extract_archive(archive)
    convert_cifar(dataset_type, archive.parent, output_directory)


def convert_cifar(dataset_type: Any, root: Path, output_directory: Path) -> None:
    """Read CIFAR with torchvision's dataset class, and write a directory of PNG files per class."""
    root = root.resolve()
    dataset_root = root.parent if root.name == dataset_type.base_folder else root
    for split in ("train", "test"):
        try:
            dataset = dataset_type(dataset_root, train=split == "train")
        except RuntimeError:
            archive_name, directory_name = dataset_type.filename, dataset_type.base_folder
            raise ValueError(f"it has neither {archive_name} nor a complete {directory_name}/") from None
        _write_images(dataset.data, dataset.targets, dataset.classes, output_directory / split)


def unpack_svhn(archive: Path, output_directory: Path) -> None:
    from torchvision.datasets import SVHN

    for split in ("train", "test"):
        dataset = SVHN(archive.parent, split)
        images = dataset.data.transpose(0, 2, 3, 1)
        _write_images(images, dataset.labels, "0123456789", output_directory / split)


def _write_images(
    images: np.ndarray, targets: Iterable[int], classes: Sequence[str], output_directory: Path
) -> None:
    for name in classes:
        (output_directory / name).mkdir(parents=True)
    for index, (pixels, target) in enumerate(zip(images, targets, strict=True)):
        Image.fromarray(pixels).save(output_directory / classes[target] / f"{index:05}.png")


def _create_cifar_spec(name: str) -> DownloadSpec:
    import torchvision

    dataset_type = getattr(torchvision.datasets, name)
    unpack, convert = partial(unpack_cifar, dataset_type), partial(convert_cifar, dataset_type)
    return DownloadSpec(dataset_type.url, f"md5:{dataset_type.tgz_md5}", unpack, convert=convert)


def _create_svhn_spec() -> DownloadSpec:
    from torchvision.datasets import SVHN

    train, test = ((url, f"md5:{md5}") for url, _, md5 in map(SVHN.split_list.get, ("train", "test")))
    return DownloadSpec(*train, unpack_svhn, extra_files=(test,))


def _create_people_spec(dataset: str) -> DownloadSpec:
    def unpack(first_file: Path, output_directory: Path) -> None:
        people = read_people([first_file.parent]).get(dataset)
        if not people or people.fingerprint != human_benchmark.DATASETS[dataset].people_fingerprint:
            raise ValueError("the decisions do not match their checksum")
        output_directory.mkdir()
        for file in first_file.parent.iterdir():
            shutil.copyfile(file, output_directory / file.name)

    numbers = range(1, 1 + human_benchmark.DATASETS[dataset].people_count)
    urls = [f"{_TOOLBOX_DECISIONS_URL}/{dataset}/{dataset}_subject-{n:02}_session_1.csv" for n in numbers]
    return DownloadSpec(urls[0], None, unpack, tuple((url, None) for url in urls[1:]))


def _create_benchmark_images_spec(dataset: str, people_directory: Path) -> DownloadSpec:
    """The archives have no published checksum, so they are verified to have every image that people saw."""

    def unpack(archive: Path, output_directory: Path) -> None:
        with tarfile.open(archive) as tar_file:
            tar_file.extractall(root := archive.with_name("extracted"), filter="data")
        directory = human_benchmark.find_image_directories(root).get(dataset, root)
        people = read_people([people_directory])
        human_benchmark.select_datasets(people, [dataset], f"people's decisions in {people_directory}")
        human_benchmark.list_image_paths(directory, people[dataset].reference.image_ids.tolist())
        directory.rename(output_directory)

    return DownloadSpec(f"{_TOOLBOX_IMAGES_URL}/{dataset}.tar.gz", None, unpack)


def _list_benchmark_downloads(part: str, root: Path) -> dict[Path, Callable[[], DownloadSpec]]:
    """`part` is a dataset, raw-data for the decisions alone, or "" for everything."""
    has_images = part != human_benchmark.DECISIONS_DIRECTORY
    downloads: dict[Path, Callable[[], DownloadSpec]] = {}
    for dataset in (
        human_benchmark.parse_dataset_names(part) if part and has_images else human_benchmark.DATASETS
    ):
        people_directory = root / human_benchmark.DECISIONS_DIRECTORY / dataset
        downloads[people_directory] = partial(_create_people_spec, dataset)
        if has_images:
            create_spec = partial(_create_benchmark_images_spec, dataset, people_directory)
            downloads[root / human_benchmark.IMAGES_DIRECTORY / dataset] = create_spec
    return downloads


DOWNLOADS: dict[str, Callable[[], DownloadSpec]] = {
    "cue-conflict": lambda: DownloadSpec(
        f"https://github.com/rgeirhos/texture-vs-shape/archive/{_GEIRHOS_COMMIT}.zip", None, unpack_stimuli
    ),
    "tiny-imagenet": lambda: DownloadSpec(
        "https://cs231n.stanford.edu/tiny-imagenet-200.zip",
        "md5:90528d7ca1a48142e341f4ef8d21d0de",
        partial(extract_zip_directory, "tiny-imagenet-200"),
    ),
    "cifar10": lambda: _create_cifar_spec("CIFAR10"),
    "cifar100": lambda: _create_cifar_spec("CIFAR100"),
    "svhn": _create_svhn_spec,
}


def fetch_dataset(
    name: str,
    root: str | Path | None = None,
    mirror: str | None = None,
    local_directory: str | Path | None = None,
) -> Path:
    """Return `root/name`, creating it if needed. `mirror` and `local_directory` have the same file names."""
    base_name, _, part = name.partition("/")
    output_directory = _get_download_path(base_name, root)
    if base_name == human_benchmark.DOWNLOAD_NAME:
        downloads = _list_benchmark_downloads(part, output_directory)
    elif name in DOWNLOADS:
        downloads = {output_directory: DOWNLOADS[name]}
    else:
        suggestion = suggest_names(name, [*DOWNLOADS, human_benchmark.DOWNLOAD_NAME])
        raise InputError(f"Unknown download {name!r}.{suggestion}")
    local_directory = Path(local_directory).expanduser() if local_directory else None
    if local_directory and local_directory.resolve().is_relative_to(output_directory.resolve()):
        raise InputError(
            f"{name} would be written to {output_directory}, which contains --from. Choose another -o."
        )
    for directory, create_spec in downloads.items():
        download = partial(_download_dataset, name, create_spec, directory, mirror, local_directory)
        populate_directory_once(directory, download)
    return output_directory


def _get_download_path(name: str, root: str | Path | None) -> Path:
    import pooch

    return Path(root or pooch.os_cache("texbias")).expanduser() / name


def _download_dataset(
    name: str,
    create_spec: Callable[[], DownloadSpec],
    output_directory: Path,
    mirror: str | None,
    local_directory: Path | None,
) -> None:
    import pooch

    spec, mirror = create_spec(), mirror or os.environ.get("TEXBIAS_MIRROR")
    archive_name = spec.url.rpartition("/")[2]
    pooch.get_logger().setLevel("WARNING")
    downloader = (lambda source, target, _: shutil.copyfile(source, target)) if local_directory else None
    retrieve = partial(pooch.retrieve, downloader=downloader, progressbar=True)
    with (
        stage_atomic_write(output_directory) as temporary_path,
        tempfile.TemporaryDirectory(dir=temporary_path.parent) as download_directory,
    ):
        location, files = str(local_directory), []
        try:
            if local_directory and spec.convert and not (local_directory / archive_name).exists():
                spec.convert(local_directory, temporary_path)
                return
            for url, checksum in ((spec.url, spec.checksum), *spec.extra_files):
                filename = url.rpartition("/")[2]
                remote_url = f"{mirror.rstrip('/')}/{filename}" if mirror else url
                location = str(_find_local_file(local_directory, url)) if local_directory else remote_url
                files.append(retrieve(location, checksum, filename, download_directory))
            spec.unpack(Path(files[0]), temporary_path)
        except (
            InputError,
            OSError,
            ValueError,
            EOFError,
            tarfile.TarError,
            zipfile.BadZipFile,
            zlib.error,
        ) as error:
            raise InputError(f"Cannot fetch {name} from {location}: {error}") from None


def _find_local_file(directory: Path, url: str) -> Path:
    """The file may also be under the URL's last two directories, as in a checkout of a repository."""
    parts = url.split("/")
    return next(
        filter(Path.exists, (directory.joinpath(*parts[-n:]) for n in (1, 2, 3))), directory / parts[-1]
    )


def get_stimuli_path(path: str | Path | None) -> Path:
    """Return the path that `resolve_stimuli_directory` would return, without downloading."""
    return _get_configured_stimuli_path(path) or _get_download_path("cue-conflict", None)


def _get_configured_stimuli_path(path: str | Path | None) -> Path | None:
    path = path or os.environ.get("TEXBIAS_STIMULI")
    return Path(path).expanduser() if path else None


def resolve_stimuli_directory(path: str | Path | None) -> Path:
    """Return `path`, or `TEXBIAS_STIMULI`, or else Geirhos's stimuli, which are downloaded once."""
    if configured_path := _get_configured_stimuli_path(path):
        return configured_path
    try:
        return fetch_dataset("cue-conflict")
    except InputError as error:
        raise InputError(f"{error}\nIf you have the stimuli, pass their directory with --stimuli.") from None
