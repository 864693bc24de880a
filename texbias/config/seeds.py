"""The settings of `--seeds auto`."""

from dataclasses import dataclass

from texbias.config.grid import MAX_RUNS, Grid
from texbias.config.options import Options
from texbias.errors import InputError, suggest_names

_GOALS = ("front", "shape_bias", "val_accuracy")


@dataclass(frozen=True)
class SeedSettings:
    budget: int
    goal: str
    tolerance: float
    min_accuracy: float | None  # None for the default mask

    def describe_goal(self) -> str:
        if self.goal == "front":
            return "on the accuracy–bias front"
        points = f"{100 * self.tolerance:g} point{'' if self.tolerance == 0.01 else 's'}"
        return f"within {points} of the best {'shape bias' if self.goal == 'shape_bias' else 'accuracy'}"


def resolve_seed_settings(grid: Grid, options: Options) -> SeedSettings | None:
    """Return None if the sweep's seeds are fixed. `options` take precedence over the sweep's own settings."""
    mode = grid.seeds if options.seeds is None else options.seeds
    if mode not in ("auto", "fixed"):
        raise InputError(f"--seeds must be auto or fixed, got {mode!r}. To list seeds, use --set seed=0,1,2.")
    if mode == "fixed":
        if (options.budget, options.goal, options.within) != (None, None, None):
            raise InputError("--budget, --goal and --within need --seeds auto.")
        return None
    budget = grid.budget if options.budget is None else options.budget
    if budget is None:
        raise InputError("--seeds auto needs --budget RUNS.")
    if type(budget) is not int or not 2 <= budget <= MAX_RUNS:
        raise InputError(f"--budget must be an integer from 2 to {MAX_RUNS:,}, got {budget!r}.")
    goal = "front" if options.goal is None else options.goal
    if goal not in _GOALS:
        raise InputError(f"Unknown --goal {goal!r}.{suggest_names(goal, _GOALS)}")
    if goal == "front" and options.within is not None:
        raise InputError("--within needs --goal shape_bias or --goal val_accuracy.")
    if goal != "front" and grid.ranges:
        raise InputError(f"A search confirms its front, so it cannot have --goal {goal}.")
    tolerance = 0.01 if options.within is None else options.within
    if not 0 < tolerance < 1:
        raise InputError(
            f"--within must be a positive fraction, such as 0.01 for one point, got {tolerance:g}."
        )
    min_accuracy = grid.min_accuracy if grid.ranges and options.min_accuracy is None else options.min_accuracy
    if min_accuracy is not None and not 0 <= min_accuracy <= 1:
        raise InputError(f"--min-accuracy must be a fraction from 0 to 1, got {min_accuracy:g}.")
    if len(Grid().apply_overrides(options.set or {}).axes.get("seed", ())) > 1:
        raise InputError("--seeds auto selects the seeds, so --set seed can give only the first one.")
    return SeedSettings(budget, goal, tolerance, min_accuracy)


def keep_first_seed(grid: Grid) -> Grid:
    """Return `grid` with one run for each cell."""
    seeds = (value["seed"] for values in grid.axes.values() for value in values if "seed" in value)
    return grid.apply_overrides({"seed": next(seeds, grid.base.seed)})
