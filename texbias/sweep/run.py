"""The entry point for a sweep. It imports each heavy library only once the checks before it have passed."""

from collections import Counter
from collections.abc import Collection
from typing import TYPE_CHECKING

from texbias.config.fields import strip_parent_prefix, to_list
from texbias.config.grid import Grid
from texbias.config.measures import parse_measure
from texbias.config.options import Options
from texbias.config.recipe import Recipe
from texbias.config.seeds import keep_first_seed, resolve_seed_settings
from texbias.errors import InputError
from texbias.execution.signals import interrupt_on_sigterm
from texbias.sweep.callbacks import SweepCallback

if TYPE_CHECKING:
    from texbias.planning.plan import SweepPlan
    from texbias.sweep.driver import SweepOutcome

# What a sweep with work imports next, in steps of about a second.
_DRIVER_MODULES = ("texbias.sweep.driver", "ray")
_EXECUTION_MODULES = ("texbias.execution.scheduler",)


def run_sweep(
    grid: Grid, default_name: str, options: Options, callback: SweepCallback | None = None
) -> SweepOutcome:
    """Execute the runs of `grid` that have no result yet."""
    with interrupt_on_sigterm():
        plan = prepare_plan(grid, default_name, options)

        from texbias.sweep.driver import drive_sweep

        return drive_sweep(plan, callback or SweepCallback())


def prepare_plan(grid: Grid, default_name: str, options: Options) -> SweepPlan:
    """Create the plan, with every validation that does not need the tracking store."""
    paths = options.resolve_data_paths()
    name = options.name if options.name is not None else default_name + ("" if paths else "-demo")
    if not name.strip() or len(name) > 200 or not name.isprintable():
        raise InputError(f"--name must be 1 to 200 printable characters, got {name!r}.")
    requested_grid = grid.apply_overrides(options.set or {})
    if not paths:
        if options.stimuli:
            raise InputError("--stimuli needs --data: the demo dataset has its own stimuli.")
        grid = grid.to_demo()
    elif grid.base.data is None and not any("data" in fields for fields in grid.list_axis_fields()):
        grid = grid.apply_overrides({"data": _list_data_axis_values(requested_grid, paths)})
    grid = grid.apply_overrides(options.set or {})
    if (requested_grid.parent_fields or requested_grid.base.parent) and not (
        requested_grid.has_parents or grid.has_parents
    ):
        raise InputError("init.FIELD sets a field of the parent, and this sweep has none: add init=parent.")
    measure_specs = tuple(dict.fromkeys([*grid.measures, *map(parse_measure, to_list(options.measures))]))
    if seed_settings := resolve_seed_settings(grid, options):
        grid = keep_first_seed(grid)
    has_unused_accuracy = options.min_accuracy is not None and not seed_settings
    if not grid.ranges and (options.prune or options.trials is not None or has_unused_accuracy):
        raise InputError(
            "--trials, --min-accuracy and --prune are for a search, which has a range such as lr=0.01..1."
        )
    recipes, storage_root = grid.list_recipes(), options.storage_root
    recipes, excluded_counts = _filter_by_datasets(recipes, set(grid.optional) - set(paths))

    from texbias.planning.check_process import CheckRunner, is_self_contained
    from texbias.planning.jobs import check_measures, create_jobs
    from texbias.planning.sources import DataResolver

    sources = DataResolver(options)
    if not measure_specs and all(is_self_contained(item) for each in recipes for item in each.get_lineage()):
        preloaded_modules = _DRIVER_MODULES + (() if options.dry_run else _EXECUTION_MODULES)
        check_runner = CheckRunner(options.cache_directory, preloaded_modules)
    else:
        check_runner = CheckRunner()
    all_jobs = create_jobs(recipes, sources, check_runner)
    jobs, stimuli = [job for job in all_jobs if job.is_in_grid], sources.load_stimuli()
    if measure_specs:
        check_measures(measure_specs, jobs, stimuli)
    ood_dataset = sources.load_ood_dataset(grid.ood)

    from texbias.config.measures import MeasureRequest
    from texbias.execution.cluster import get_cluster_name
    from texbias.io.digests import compute_fingerprint
    from texbias.planning.plan import SweepPlan
    from texbias.planning.search_metric import resolve_search_metric
    from texbias.storage.run_storage import RunStorage

    cluster_name = None if options.local else get_cluster_name()
    run_storage = RunStorage(storage_root, stimuli.fingerprint)
    plan = SweepPlan(
        name, not paths, cluster_name, grid, options, jobs, stimuli, run_storage, sources, check_runner
    )
    plan.parent_jobs = [job for job in all_jobs if not job.is_in_grid]
    plan.excluded_run_counts = excluded_counts
    plan.ood_dataset = ood_dataset
    if measure_specs:
        from texbias.measures.human import load_measure_data

        plan.human_data = load_measure_data(measure_specs, options.cache_directory)
    plan.measure_request = MeasureRequest(
        options.suppression,
        measure_specs,
        compute_fingerprint(ood_dataset.digests) if ood_dataset else "",
        human_fingerprint=plan.human_data.fingerprint if plan.human_data else "",
    )
    search_metric = resolve_search_metric(plan, has_auto_seeds=bool(seed_settings))
    if grid.ranges:
        from texbias.planning.search import ParetoSearch

        min_accuracy = grid.min_accuracy if options.min_accuracy is None else options.min_accuracy
        trial_count = grid.trials if options.trials is None else options.trials
        plan.search = ParetoSearch(grid, jobs, trial_count, min_accuracy, search_metric)
    if seed_settings:
        from texbias.planning.seeds import SeedAllocator, check_cells

        check_cells(seed_settings, jobs, stimuli, is_search=bool(plan.search))
        plan.seed_allocator = SeedAllocator(seed_settings, is_confirmation=bool(plan.search))
    return plan


def _list_data_axis_values(grid: Grid, dataset_names: Collection[str]) -> list[str]:
    """Return the values of the implicit `data` axis: `dataset_names` without those that parents use."""
    settings = [dict(grid.base.parent), *(setting for axis in grid.axes.values() for setting in axis)]
    parent_datasets = {
        value
        for setting in settings
        for field, value in setting.items()
        if strip_parent_prefix(field) == "data"
    }
    return [name for name in dataset_names if name not in parent_datasets] or list(dataset_names)


def _filter_by_datasets(
    recipes: list[Recipe], missing_datasets: set[str]
) -> tuple[list[Recipe], dict[str, int]]:
    """Return the recipes that need none of `missing_datasets`, and the number that need each dataset."""
    runnable_recipes, excluded_counts = [], Counter[str]()
    for recipe in recipes:
        if required := missing_datasets and missing_datasets.intersection(
            item.data for item in recipe.get_lineage()
        ):
            excluded_counts.update(required)
        else:
            runnable_recipes.append(recipe)
    if not runnable_recipes:
        names = ", ".join(sorted(excluded_counts))
        raise InputError(
            f"Every run needs a missing dataset. The sweep takes {names}, each as --data NAME=PATH."
        )
    return runnable_recipes, dict(sorted(excluded_counts.items()))
