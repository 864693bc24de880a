"""Plans and performs the removal of runs, and of the files that no run needs."""

import re
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from texbias.analysis.stats.cells import select_runs
from texbias.errors import InputError
from texbias.io.cache_references import get_reference_path, list_unreferenced_entries
from texbias.io.paths import StoragePath, remove_file
from texbias.maintenance.disk_usage import (
    KEY_PATTERN,
    FileSizes,
    count_artifact_bytes,
    list_file_sizes,
    list_storage_sizes,
)
from texbias.storage.result import PARENT_DIGEST_KEY, WEIGHTS_DIGEST_KEY, Result
from texbias.storage.tensor_files import is_latest_weights_link
from texbias.storage.users import list_other_stores
from texbias.tracking import deletion
from texbias.tracking.artifact_checks import get_artifact_directory
from texbias.tracking.driver_lock import exclude_drivers
from texbias.tracking.lease import get_lease_holder
from texbias.tracking.sql_reads import read_artifact_uris
from texbias.tracking.store import LoggedRun, TrackingStore, get_configured_uri, has_result
from texbias.tracking.table import build_run_table

# In place of a weights digest: every file of the key is needed.
_ALL_FILES = "*"
_STORAGE_FILE_PATTERN = re.compile(
    r"(weights|checkpoint)(-\w+)*\.pt(\.damaged)?|result(-\w+)+\.json|\.lock|\.partial-\w+"
)


@dataclass
class RemovalPlan:
    experiment_id: str = ""  # set if the whole sweep is removed
    run_ids: list[str] = field(default_factory=list)
    run_names: list[str] = field(default_factory=list)
    # The size of each file or directory.
    artifacts: dict[Path, int] = field(default_factory=dict)
    storage_files: dict[StoragePath, int] = field(default_factory=dict)
    cache_entries: dict[Path, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # what is kept, and why

    @property
    def is_empty(self) -> bool:
        return not (self.experiment_id or self.run_ids or self.storage_files or self.cache_entries)


@contextmanager
def lock_results(store: TrackingStore) -> Iterator[None]:
    """Refuse while any sweep's driver runs: it may be about to reuse the files of another sweep."""
    with exclude_drivers(store.output_directory):
        for experiment in store.list_experiments():
            if driver := get_lease_holder(experiment):
                host = driver.partition(":")[0]
                raise InputError(
                    f"The sweep {experiment.name!r} is running on {host}. Wait for it, or stop it."
                )
        yield


def plan_deletion(
    store: TrackingStore, storage_root: StoragePath, sweep: str, where: Mapping[str, Any], statuses: list[str]
) -> RemovalPlan:
    """Plan the removal of a sweep, or of its runs that match `where` and have one of `statuses`."""
    experiment, all_runs = store.get_experiment(sweep), _read_all_runs(store)
    runs = [run for run in all_runs if run.info.experiment_id == experiment.experiment_id]
    plan, selected = RemovalPlan(), runs
    if where or statuses:
        table = select_runs(build_run_table(runs, experiment), where)
        if statuses and (table := table[table.status.isin(statuses)]).empty:
            raise InputError(f"None of these runs has the status {' or '.join(statuses)}.")
        keys = set(table.key)
        ancestor_keys = _find_ancestor_keys(runs, {run.data.tags["key"] for run in runs} - keys)
        if kept_count := len(keys & ancestor_keys):
            plan.notes.append(
                f"Selected runs that stay, because other runs descend from them: {kept_count:,}."
            )
        keys -= ancestor_keys
        selected = [run for run in runs if run.data.tags["key"] in keys]
        if statuses and "outdated" not in statuses:
            # A key has the status of its failed retraining, and its earlier result is outdated.
            row_ids = set(table.run_id)
            selected = [run for run in selected if run.info.run_id in row_ids or not has_result(run)]
    else:
        plan.experiment_id = experiment.experiment_id
        plan.cache_entries[get_reference_path(store.output_directory / "cache", sweep)] = 0
    plan.run_ids = [run.info.run_id for run in selected]
    plan.run_names = [run.info.run_name for run in selected]
    # A whole sweep also has reports and replaced runs. A tracking server manages its own artifacts.
    uris = read_artifact_uris(store.engine, experiment.experiment_id) if store.engine else {}
    artifact_root = (store.output_directory / "artifacts").resolve()
    for run_id in uris.keys() & (uris if plan.experiment_id else plan.run_ids):
        directory = Path(get_artifact_directory(uris[run_id])).parent
        # A copy of a database, which MLFLOW_TRACKING_URI names, has the paths of the original's artifacts.
        if directory.name == run_id and directory.is_relative_to(artifact_root):
            plan.artifacts[directory] = count_artifact_bytes(uris[run_id])

    selected_ids = set(plan.run_ids)
    needed = _find_needed_digests(run for run in all_runs if run.info.run_id not in selected_ids)
    owned_keys = {
        key for run in selected for key in (run.data.tags["key"], run.data.params.get("init_key", ""))
    }
    sizes = {key: files for key, files in list_storage_sizes(storage_root).items() if key in owned_keys}
    if shared_count := len(sizes.keys() & needed.keys()):
        plan.notes.append(f"Keys whose weights stay, because other runs need them: {shared_count:,}.")
    locations = (run.data.tags.get("weights") for run in selected if run.data.tags["key"] not in sizes)
    if location := next(filter(None, locations), None):
        plan.notes.append(
            f"Weights such as {location} are not in {storage_root}, so they stay. Pass the sweep's --storage."
        )
    _add_storage_files(plan, store, storage_root, sizes, needed)
    return plan


def plan_collection(store: TrackingStore, storage_root: StoragePath) -> RemovalPlan:
    """Plan the removal of the weights, checkpoints and decoded images that no sweep refers to."""
    plan, cache_directory = RemovalPlan(), store.output_directory / "cache"
    needed = _find_needed_digests(_read_all_runs(store))
    key_sizes = list_storage_sizes(storage_root)
    if storage_root != store.output_directory / "runs":
        unknown_keys = sorted(key_sizes.keys() - needed.keys())
        if kept_keys := {
            key for key in unknown_keys if _predates_records(storage_root / key, key_sizes[key])
        }:
            plan.notes.append(
                f"Keys that stay, because a store from before 0.5.0 may need them: {len(kept_keys):,}."
            )
            key_sizes = {key: files for key, files in key_sizes.items() if key not in kept_keys}
    _add_storage_files(plan, store, storage_root, key_sizes, needed)
    result_keys = {path.parent.name for path in plan.storage_files if path.name.startswith("result-")}
    if unknown_count := len(result_keys - needed.keys()):
        plan.notes.append(
            f"Completed runs among these that no sweep has: {unknown_count:,}. "
            "If the tracking store was replaced, first repeat each sweep's command, which reuses them."
        )
    sizes, sweeps = list_file_sizes(cache_directory), [item.name for item in store.list_experiments()]
    for name in list_unreferenced_entries(cache_directory, sizes, sweeps):
        plan.cache_entries[cache_directory / name] = sizes[name]
    return plan


def _predates_records(directory: StoragePath, files: FileSizes) -> bool:
    """Whether a key has a result from a release that did not record its tracking store in the storage."""
    versions = (
        result.environment.get("version.texbias", "0.0.") for _, result in _read_results(directory, files)
    )
    return any(re.match(r"0\.[0-4]\.", version) for version in versions)


def _read_results(directory: StoragePath, files: FileSizes) -> Iterator[tuple[str, Result]]:
    for name in files:
        if name.startswith("result-"):
            with suppress(ValueError):  # the next sweep reports a damaged result
                yield name, Result.from_json((directory / name).read_bytes())


def _read_all_runs(store: TrackingStore) -> list[LoggedRun]:
    return list(store.iterate_runs([experiment.experiment_id for experiment in store.list_experiments()]))


def _find_ancestor_keys(runs: list[LoggedRun], keys: set[str]) -> set[str]:
    parent_keys = {run.data.tags["key"]: run.data.params.get("init_key", "") for run in runs}
    ancestors: set[str] = set()
    while keys := {parent_keys.get(key, "") for key in keys} - ancestors:
        ancestors |= keys
    return ancestors


def _find_needed_digests(runs: Iterable[LoggedRun]) -> dict[str, set[str]]:
    """Return the digests of the weights that `runs` need, by key."""
    needed = defaultdict(set)
    for run in runs:
        tags, params = run.data.tags, run.data.params
        # An unfinished run needs its checkpoint, and one from before 0.4.0 does not name its weights.
        needed[tags["key"]].add(tags.get(WEIGHTS_DIGEST_KEY, _ALL_FILES) if has_result(run) else _ALL_FILES)
        needed[params.get("init_key", "")].add(tags.get(PARENT_DIGEST_KEY, _ALL_FILES))
        # `init` can be the path of another run's weights.
        for name in ("init", "init.init"):
            for key in KEY_PATTERN.findall(params.get(name, "")):
                needed[key].add(_ALL_FILES)
    return needed


def _add_storage_files(
    plan: RemovalPlan,
    store: TrackingStore,
    root: StoragePath,
    sizes: Mapping[str, FileSizes],
    needed: Mapping[str, set[str]],
) -> None:
    if other_stores := list_other_stores(root, store.output_directory, get_configured_uri()):
        plan.notes.append(
            f"Nothing is removed from {root}, because {' and '.join(other_stores)} also used it."
        )
        return
    for key, files in sizes.items():
        names = list(files) if key not in needed else _list_superseded_files(root, key, files, needed[key])
        plan.storage_files |= {
            root / key / name: files[name] for name in names if _STORAGE_FILE_PATTERN.fullmatch(name)
        }


def _list_superseded_files(root: StoragePath, key: str, files: FileSizes, digests: set[str]) -> list[str]:
    """List the checkpoints of a key whose runs are complete, and its trainings that no run has."""
    if _ALL_FILES in digests:
        return []
    names = [name for name in files if name.startswith(("checkpoint-", ".partial-"))]
    weights = {name: name.removeprefix("weights-").partition(".")[0] for name in files if "weights-" in name}
    if superseded := set(weights.values()) - digests:
        names += [name for name, digest in weights.items() if digest in superseded]
        for name, result in _read_results(root / key, files):
            names += [name] * (result.environment.get(WEIGHTS_DIGEST_KEY) in superseded)
    return names


def apply_removal(store: TrackingStore, plan: RemovalPlan) -> None:
    """Remove runs before files, and results before weights, so that an interruption leaves only garbage."""
    if plan.experiment_id:
        deletion.delete_experiment(store, plan.experiment_id)
    elif plan.run_ids:
        deletion.delete_runs(store, plan.run_ids)
    storage_files = sorted(plan.storage_files, key=lambda path: not path.name.startswith("result-"))
    for path in (*plan.artifacts, *storage_files, *plan.cache_entries):
        if isinstance(path, Path) and path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            remove_file(path)
    for directory in {path.parent for path in (*plan.artifacts, *storage_files) if isinstance(path, Path)}:
        if is_latest_weights_link(link := directory / "weights.pt") and not link.exists():
            link.unlink()
            if remaining_weights := list(directory.glob("weights-*.pt")):
                link.symlink_to(max(remaining_weights, key=lambda path: path.stat().st_mtime).name)
        with suppress(OSError):  # it has other files
            directory.rmdir()
