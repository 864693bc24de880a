"""The plan, as it is printed before a sweep."""

from collections.abc import Iterator, Mapping, Sequence

from rich.console import Console

from texbias.cli.user_components import list_component_names
from texbias.cli.views.console import console, format_count, format_duration
from texbias.config.fields import FIELDS, UNSET_KEYWORDS, get_exclusive_field, strip_parent_prefix
from texbias.config.recipe import is_displayed_field
from texbias.config.values import format_value
from texbias.data.sampling.notes import describe_subset
from texbias.data.sampling.subset import Subset
from texbias.data.sources.pack import PackSource
from texbias.io.files import format_bytes
from texbias.measures.cue_conflict import get_scored_mask, get_shared_classes
from texbias.planning.jobs import Job
from texbias.planning.plan import SweepPlan
from texbias.training.labeling import list_style_classes

_MAX_DAMAGED_FILES = 10

# A title, which is empty on a section's later lines, and the line's text.
type _Line = tuple[str, str]


def print_plan(plan: SweepPlan, console: Console = console) -> None:
    location = f"the Ray cluster {plan.cluster_name}" if plan.cluster_name else "this machine"
    console.print(f"Sweep {plan.name}, on {location}", style="bold")
    if plan.is_demo:
        console.print(
            "This is the DEMO: real training on generated images. For a real sweep, add --data PATH."
        )
    for title, text in _describe_plan(plan):
        console.print(f"  {title:<9}{text}")


def _describe_plan(plan: SweepPlan) -> Iterator[_Line]:
    yield from _describe_runs(plan)
    if plan.search:
        metric = plan.search.metric.replace("_", " ")
        goal = f"accuracy and {metric}, among runs that reach {plan.search.min_accuracy:.0%} accuracy"
        yield "Search", f"{plan.search.trial_count:,} trials for {goal}"
    if allocator := plan.seed_allocator:
        goal, budget = allocator.settings.describe_goal(), allocator.settings.budget
        verb = "confirm" if plan.search else "find"
        yield "Seeds", f"up to {budget:,} runs to {verb} the cells {goal}, and fewer if that is settled"
    yield from _describe_grid(plan)
    yield from _describe_measures(plan)
    if names := list_component_names(plan.grid, plan.options):
        yield "Code", ", ".join(names)

    # Describe each subset once, by a job whose head has object classes if there is one.
    jobs = sorted(plan.parent_jobs + plan.grid_jobs, key=lambda job: bool(job.problem.head.object_classes))
    job_by_subset = {job.subset.fingerprint: job for job in jobs}
    for job in sorted(job_by_subset.values(), key=lambda job: str(job.recipe.data)):
        yield from _describe_data(plan, job)

    if plan.expected_runs:
        yield from _describe_cost(plan)


def _describe_runs(plan: SweepPlan) -> Iterator[_Line]:
    optional_counts = {
        "to copy": len(plan.jobs_to_copy),
        "to score from kept weights": len(plan.jobs_to_score),
        "to skip, whose parent diverged": len(plan.jobs_to_skip),
    }
    counts = [
        f"{len(plan.completed_jobs):,} done",
        *(f"{count:,} {label}" for label, count in optional_counts.items() if count),
        f"{len(plan.jobs_to_train) + plan.remaining_trial_count:,} to train",
    ]
    yield "Runs", f"{len(plan.jobs) + plan.remaining_trial_count:,} in all: {', '.join(counts)}"
    if parent_count := sum(not job.is_in_grid for job in plan.jobs):
        yield "", f"{parent_count:,} of them only as parents, which other runs start from"
    for name, count in plan.excluded_run_counts.items():
        yield "", f"excluded: {format_count(count, 'run')} that would need --data {name}=PATH"
    if plan.is_resuming_rerun:
        yield "", f"resuming the --rerun of {plan.rerun_start_time[:16].replace('T', ' ')} UTC"
    if plan.edited_run_count:
        runs = format_count(plan.edited_run_count, "earlier run")
        yield "", f"outdated by an edit of the data, a component's code or the initial weights: {runs}"
    if plan.unscorable_count:
        runs = format_count(plan.unscorable_count, "run")
        yield "", f"kept with outdated scores, for lack of weights: {runs} (--rerun trains them again)"
    for index, path in enumerate(plan.damaged_files[:_MAX_DAMAGED_FILES]):
        yield "" if index else "Damaged", path
    if len(plan.damaged_files) > _MAX_DAMAGED_FILES:
        yield "", f"and {len(plan.damaged_files) - _MAX_DAMAGED_FILES:,} more"


def _describe_grid(plan: SweepPlan) -> Iterator[_Line]:
    grid, recipe = plan.grid, plan.grid_jobs[0].recipe
    axes = {name: values for name, values in grid.axes.items() if len(values) > 1 or name in grid.ranges}
    for index, (name, values) in enumerate(axes.items()):
        labels = [_format_axis_value(name, value) for value in values]
        is_merged = name in FIELDS and FIELDS[name].is_in_key and name not in ("data", *grid.ranges)
        is_merged = is_merged and len({getattr(job.recipe, name) for job in plan.grid_jobs}) == 1
        note = " (no effect with the other fields, so only one value runs)" * bool(is_merged)
        yield "" if index else "Axes", f"{name} = {_join_truncated(labels, 12)}{note}"

    varying_fields = {field for values in axes.values() for value in values for field in value}
    hidden_fields = {
        *("data", "init.data"),
        "steps" if recipe.epochs else "epochs",
        "weight_decay" if recipe.lr_wd is not None else "lr_wd",
        *varying_fields,
        *map(get_exclusive_field, varying_fields),
    }
    hidden_fields |= {"seed"} if plan.seed_allocator else set()
    hidden_fields |= {"part_size"} if "gpus" in varying_fields and not recipe.part_size else set()
    params = recipe.to_params()
    for other in {job.recipe.preset: job.recipe for job in reversed(plan.grid_jobs)}.values():
        hidden_fields |= {field for field, value in other.to_params().items() if value != params.get(field)}
    fields = [field for field in params if field not in hidden_fields and is_displayed_field(field, params)]
    yield "Recipe", " ".join(f"{field}={format_value(params[field])}" for field in fields)


def _describe_measures(plan: SweepPlan) -> Iterator[_Line]:
    if measures := [
        *plan.measure_request.measure_specs,
        *["suppression"] * plan.measure_request.suppression,
        *["ood_auroc"] * bool(plan.ood_dataset),
    ]:
        yield "Measures", ", ".join(measures)
    if plan.grid.ood and not plan.ood_dataset:
        yield "Measures", "no ood_auroc without --ood PATH"


def _describe_data(plan: SweepPlan, job: Job) -> Iterator[_Line]:
    subset, labels = job.subset, job.subset.labels
    train_count, val_count = (len(subset.listings[split]) for split in ("train", "val"))
    loading = "streamed through FFCV" if plan.should_stream(subset) else "in memory"
    kind = "pack" if isinstance(subset.source, PackSource) else "directory"
    if labels.is_pooled:
        images = f"{train_count:,} images, split by each run,"
    else:
        images = f"{train_count:,} training and {val_count:,} validation images"
    classes = {labels.object_class_map[name] for name in set(labels.classes["train"].tolist())} - {None}
    styles = f" in {count} styles" if (count := len(list_style_classes(labels))) > 1 else ""
    yield "Data", f"{job.recipe.data} ({kind}, {loading}): {images} of {len(classes)} object classes{styles}"
    for note in () if plan.is_demo else _iterate_subset_notes(subset):
        yield "", note
    if not labels.is_pooled and job.is_in_grid:
        shared_classes = get_shared_classes(plan.stimuli, job.problem.head.output_objects)
        if scored_count := int(get_scored_mask(plan.stimuli, shared_classes).sum()):
            detail = f"in {len(shared_classes)} classes"
        else:
            detail = "shape bias is undefined without two classes in common"
        yield "Stimuli", f"{scored_count:,} of {len(plan.stimuli.names):,} are scored, {detail}"


def _describe_cost(plan: SweepPlan) -> Iterator[_Line]:
    devices, is_gpu = plan.devices, plan.devices.device_type == "cuda"
    text = format_count(devices.count, "GPU" if is_gpu else "CPU core")
    if devices.is_autoscaling:
        limit = f"up to {devices.gpu_limit:,}" if devices.gpu_limit else "more"
        text += f" now, and {limit} as the cluster grows"
        text += "" if devices.count else " (--max-gpus 0 would use its CPUs)"
    if is_gpu and not plan.cluster_name:
        text += f" ({plan.check_runner.checks.get_device_name('cuda')})"
    yield "Devices", text
    cache_bytes = sum(subset.decoded_bytes for subset in plan.subsets if not _is_read_in_place(plan, subset))
    weight_size, cache_size = format_bytes(plan.weight_bytes), format_bytes(cache_bytes)
    yield "Disk", f"{weight_size} of weights, and about {cache_size} of cached images"
    if plan.device_hours is None:
        yield "Cost", "unknown until one such run has been timed"
        return
    text = f"about {plan.device_hours:.3g} {'GPU' if is_gpu else 'core'}-hours"
    if devices.count:
        text += f", or {format_duration(3600 * plan.device_hours / devices.count)} on these devices"
    yield "Cost", text


def _is_read_in_place(plan: SweepPlan, subset: Subset) -> bool:
    source = subset.source
    return isinstance(source, PackSource) and (plan.should_stream(subset) or not source.is_compressed)


def _iterate_subset_notes(subset: Subset) -> Iterator[str]:
    yield from describe_subset(subset)
    if subset.undersized_classes:
        counts = [f"{name} {count:,}" for name, count in subset.undersized_classes.items()]
        yield f"fewer than images_per_class: {_join_truncated(counts, 16)}"
    if classes := subset.unvalidated_classes:
        yield f"no validation images, so not in val_accuracy: {_join_truncated(classes, 16)}"
    if classes := subset.untrained_classes:
        yield f"no training images, so excluded: {_join_truncated(classes, 16)}"


def _format_axis_value(axis_name: str, fields: Mapping[str, object]) -> str:
    """Format one value of an axis, with the other fields that it sets in parentheses."""
    texts = {
        field: UNSET_KEYWORDS.get(strip_parent_prefix(field), "none")
        if value is None
        else format_value(value)
        for field, value in fields.items()
    }
    label, assignments = texts.pop(axis_name), list(map("=".join, texts.items()))
    return f"{label} ({_join_truncated(assignments, 3)})" if assignments else label


def _join_truncated(items: Sequence[str], max_count: int) -> str:
    suffix = f" and {len(items) - max_count:,} more" if len(items) > max_count else ""
    return ", ".join(items[:max_count]) + suffix
