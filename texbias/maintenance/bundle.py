"""A sweep as one ZIP archive, which another results directory imports.

An import never uses the archive's member names as paths: it builds each path from values that it validated.
"""

import dataclasses
import json
import re
import shutil
import uuid
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

import texbias
from texbias.errors import InputError
from texbias.io.files import require_disk_space, stage_atomic_write
from texbias.io.paths import StoragePath, parse_storage_path
from texbias.maintenance.disk_usage import KEY_PATTERN
from texbias.maintenance.removal import lock_results
from texbias.storage.result import TRAINING_ID_KEY, WEIGHTS_DIGEST_KEY, Result
from texbias.storage.run_storage import RunStorage
from texbias.storage.tensor_files import read_verified_bytes
from texbias.storage.users import register_store
from texbias.tracking.details import ArtifactReader
from texbias.tracking.lease import LEASE_TAG
from texbias.tracking.run_import import RunImporter, RunSnapshot, create_imported_sweep
from texbias.tracking.store import (
    AXES_TAG,
    DECISIONS_FILE,
    DEMO_TAG,
    RESULT_FILE,
    STIMULI_TAG,
    LoggedRun,
    TrackingStore,
    get_configured_uri,
    has_result,
)

FORMAT_VERSION = 1
MANIFEST_FILE, WEIGHTS_FILE = "manifest.json", "weights.pt"

# These hold the paths and host names of the machine that ran the sweep.
_LOCAL_TAGS = ("driver", "weights", "traceback")
# From a damaged archive, and from a manifest with other keys or types.
_DAMAGE_ERRORS = (
    *(zipfile.BadZipFile, zlib.error, EOFError, RuntimeError),
    *(AttributeError, LookupError, TypeError, ValueError),
)


def write_bundle(
    store: TrackingStore, sweep: str, path: Path, extra_files: Mapping[str, bytes], has_weights: bool
) -> tuple[int, int]:
    """Write the sweep's runs and `extra_files`. Return the number of runs, and of their weights files."""
    experiment, artifacts = store.get_experiment(sweep), ArtifactReader(store.output_directory)
    runs = [run for run in store.iterate_runs([experiment.experiment_id]) if run.data.params]
    manifest = {
        "format": FORMAT_VERSION,
        "texbias": texbias.__version__,
        "name": sweep,
        "tags": {name: value for name, value in experiment.tags.items() if name != LEASE_TAG},
        "runs": [vars(_take_snapshot(run)) for run in runs],
    }
    weights_count = 0
    with (
        stage_atomic_write(path) as temporary_path,
        zipfile.ZipFile(temporary_path, "w", zipfile.ZIP_DEFLATED, compresslevel=3) as archive,
    ):
        for name, content in {MANIFEST_FILE: json.dumps(manifest).encode(), **extra_files}.items():
            archive.writestr(name, content)
        for index, run in enumerate(runs):
            if not has_result(run):
                continue
            address = sweep, run.info.run_id
            ((decisions,),) = artifacts.read_result_fields([address], "decisions")  # raises if it is damaged
            for name in (RESULT_FILE, DECISIONS_FILE) if decisions else (RESULT_FILE,):
                archive.writestr(f"runs/{index}/{name}", artifacts.read_text(*address, name))
            location = run.data.tags.get("weights") if has_weights else None
            if location and (weights_path := parse_storage_path(location)).exists():
                content = read_verified_bytes(weights_path)
                archive.writestr(f"runs/{index}/{WEIGHTS_FILE}", content, zipfile.ZIP_STORED)
                weights_count += 1
    return len(runs), weights_count


def _take_snapshot(run: LoggedRun) -> RunSnapshot:
    info, tags = run.info, {name: value for name, value in run.data.tags.items() if name not in _LOCAL_TAGS}
    status = info.status
    if status == "RUNNING":
        status, tags["status"] = "KILLED", "interrupted"
    end_time = info.end_time or info.start_time
    return RunSnapshot(
        info.run_name, status, info.start_time, end_time, run.data.params, tags, run.data.metrics
    )


@contextmanager
def _report_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except _DAMAGE_ERRORS as error:
        raise InputError(f"{path} is damaged or is not a bundle: {type(error).__name__}: {error}") from None


def import_bundle(
    path: Path, output_directory: Path, storage_root: StoragePath, name: str | None = None
) -> tuple[str, int]:
    """Add the bundle's sweep to `output_directory`. Return its name and its number of runs."""
    with ExitStack() as stack, _report_damage(path):
        archive = stack.enter_context(zipfile.ZipFile(path))
        size = sum(member.file_size for member in archive.infolist())
        require_disk_space(output_directory, size, f"Importing {path}")
        manifest = json.loads(archive.read(MANIFEST_FILE))
        if manifest["format"] != FORMAT_VERSION:
            raise InputError(
                f"{path} has format {manifest['format']}, and this texbias reads format {FORMAT_VERSION}. "
                "Upgrade texbias."
            )
        tags, runs = manifest["tags"], [RunSnapshot(**run) for run in manifest["runs"]]
        _validate_manifest(tags, runs)
        if damaged_name := archive.testzip():
            raise zipfile.BadZipFile(f"{damaged_name} has a wrong checksum")

        store, name = TrackingStore(output_directory, create=True), name or manifest["name"]
        storage = RunStorage(storage_root, tags[STIMULI_TAG])
        register_store(storage_root, output_directory, get_configured_uri())
        stack.enter_context(lock_results(store))
        importer = stack.enter_context(create_imported_sweep(store, name, tags))
        with ExitStack() as cleanup:
            for index, run in enumerate(runs):
                run_directory = importer.artifact_root / uuid.uuid4().hex
                cleanup.callback(shutil.rmtree, run_directory, ignore_errors=True)
                _import_run(archive, f"runs/{index}/", run, importer, run_directory, storage)
            cleanup.pop_all()
    return name, len(runs)


def _validate_manifest(tags: Mapping[str, str], runs: list[RunSnapshot]) -> None:
    if missing_tags := {AXES_TAG, DEMO_TAG, STIMULI_TAG} - tags.keys():
        raise ValueError(f"its sweep lacks the tag {min(missing_tags)}.")
    _validate_path_components(tags)
    for run in runs:
        if not KEY_PATTERN.fullmatch(run.tags["key"]) or run.status not in ("FINISHED", "FAILED", "KILLED"):
            raise ValueError(f"a run has the key {run.tags['key']!r} and the status {run.status!r}.")
        _validate_path_components(run.tags | run.params)


def _validate_path_components(values: Mapping[str, str]) -> None:
    """These values become parts of file names, now or in a later sweep."""
    for name in (STIMULI_TAG, TRAINING_ID_KEY, WEIGHTS_DIGEST_KEY, "init_key", "stimuli_fingerprint"):
        if not re.fullmatch(r"[\w-]*", values.get(name, ""), re.ASCII):
            raise ValueError(f"{values[name]!r} is no possible {name}.")


def _import_run(
    archive: zipfile.ZipFile,
    prefix: str,
    run: RunSnapshot,
    importer: RunImporter,
    run_directory: Path,
    storage: RunStorage,
) -> None:
    tags, curve = {name: value for name, value in run.tags.items() if name not in _LOCAL_TAGS}, []
    if run.status == "FINISHED":
        result = Result.from_json(archive.read(prefix + RESULT_FILE), f"The bundle's {prefix}{RESULT_FILE}")
        _validate_path_components(result.environment)
        (directory := run_directory / "artifacts").mkdir(parents=True)
        for name in (RESULT_FILE, DECISIONS_FILE) if result.decisions else (RESULT_FILE,):
            (directory / name).write_bytes(archive.read(prefix + name))
        if prefix + WEIGHTS_FILE in archive.NameToInfo:
            weights = archive.read(prefix + WEIGHTS_FILE)
            tags["weights"] = str(storage.import_training(tags["key"], result, weights))
        curve = result.curve
    importer.add_run(run_directory.name, dataclasses.replace(run, tags=tags), curve)
