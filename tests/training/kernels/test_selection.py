"""Kernel selection on a CPU, with a fake timer: each candidate declares its effect on the step time."""

from collections import Counter

import pytest
import torch

from tests.support import SMALL_RECIPE_FIELDS, make_worker, strip_timing_metrics, train_run
from texbias import Recipe
from texbias.training.kernels import selection
from texbias.training.kernels.selection import KernelSelector, MismatchError
from texbias.training.optimiser import Optimiser
from texbias.training.runtime import step_builder
from texbias.training.runtime.step_parts import Candidate

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def added_seconds(monkeypatch):
    """The list of seconds that candidates add to a step's base duration of 1."""
    seconds = []

    def time_call(function, device):
        seconds.clear()
        function()
        return 1 + sum(seconds)

    monkeypatch.setattr(step_builder, "time_call", time_call)
    return seconds


def wrap_forward(name, transform, **options):
    def apply(parts):
        forward = parts.forward
        parts.forward = lambda x: transform(forward(x))

    return Candidate(name, apply, **options)


@pytest.fixture
def make_timed_candidate(added_seconds):
    return lambda name, seconds, **options: wrap_forward(
        name, lambda y: added_seconds.append(seconds) or y, **options
    )


def raise_error(*_):
    raise RuntimeError("no kernel image")


class HalvedRateOptimiser(Optimiser):
    def step(self):
        self.lr /= 2
        super().step()


def set_norm_momentum(parts):
    parts.model[1].momentum = 0.2


INCORRECT_CANDIDATES = {
    "output": wrap_forward("wrong", lambda y: 2 * y),
    "gradient": wrap_forward("wrong", lambda y: 2 * y - y.detach()),
    "nan": wrap_forward("wrong", lambda y: y * torch.nan),
    "update": Candidate("wrong", lambda parts: setattr(parts, "optimiser_type", HalvedRateOptimiser)),
    "statistics": Candidate("wrong", set_norm_momentum),
}


def test_incorrect_slow_and_raising_candidates_are_rejected(data, stimuli, tmp_path, make_timed_candidate):
    candidates = [
        INCORRECT_CANDIDATES["gradient"],
        make_timed_candidate("slow", 0.5),
        wrap_forward("raising", raise_error),
        make_timed_candidate("fast", -0.5),
        make_timed_candidate("unverified", -0.1, verify=raise_error),
        make_timed_candidate("inapplicable", -0.1, is_applicable=lambda parts: False),
    ]
    run = train_run(data, make_worker(stimuli, tmp_path, candidates=candidates), steps=5)
    tags = run.get_result().environment
    reasons = dict(entry.split(": ", 1) for entry in tags["kernels_dropped"].split("; "))
    assert tags["kernels"] == "fast"
    assert reasons.pop("wrong").startswith("MismatchError: model.0.weight differs")
    assert reasons == {
        "slow": "slower, 1,500.00 ms against 1,000.00 ms",
        "raising": "RuntimeError: no kernel image",
        "unverified": "RuntimeError: no kernel image",
    }
    expected = train_run(data, make_worker(stimuli, tmp_path), steps=5)
    assert strip_timing_metrics(run.curve) == strip_timing_metrics(expected.curve)


@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("fault", INCORRECT_CANDIDATES)
def test_incorrect_step_is_detected(data, stimuli, tmp_path, fault, precision):
    worker = make_worker(stimuli, tmp_path, candidates=[INCORRECT_CANDIDATES[fault]])
    worker.backend.precision = precision
    (slot,) = worker.get_slots(Recipe(**SMALL_RECIPE_FIELDS), data)
    assert slot.tags["kernels"] == "none" and "MismatchError" in slot.tags["kernels_dropped"]


def test_incorrect_gradient_is_detected_with_zero_initialised_head(data, stimuli, tmp_path):
    def reverse_gradient(parts):
        parts.model[0].register_forward_hook(lambda _, inputs, y: 2 * y.detach() - y)

    worker = make_worker(stimuli, tmp_path, candidates=[Candidate("wrong", reverse_gradient)])
    recipe = Recipe(**SMALL_RECIPE_FIELDS | {"arch": "tests.training.networks:build_with_zero_head"})
    assert "MismatchError" in worker.get_slots(recipe, data)[0].tags["kernels_dropped"]


def test_rounding_differences_are_accepted(data, stimuli, tmp_path):
    def use_other_layout(parts):
        parts.model.to(memory_format=torch.contiguous_format)
        parts.forward = lambda x: parts.model(x.contiguous())

    worker = make_worker(stimuli, tmp_path, candidates=[Candidate("layout", use_other_layout)])
    recipe = Recipe(**SMALL_RECIPE_FIELDS | {"arch": "resnet18", "resolution": 64})
    assert worker.get_slots(recipe, data)[0].tags == {"kernels": "layout"}


@pytest.mark.parametrize(("planned_steps", "expected"), [(99, "fused"), (101, "compile")])
def test_expensive_candidate_requires_enough_planned_steps(
    data, stimuli, tmp_path, make_timed_candidate, planned_steps, expected
):
    expensive = make_timed_candidate("compile", -0.1, get_min_seconds=lambda parts: 50, replaces=("fused",))
    worker = make_worker(stimuli, tmp_path, candidates=[make_timed_candidate("fused", -0.5), expensive])
    assert worker.get_slots(Recipe(**SMALL_RECIPE_FIELDS), data, planned_steps)[0].tags["kernels"] == expected


def test_worker_verifies_each_kernel_once(data, stimuli, tmp_path, make_timed_candidate):
    calls = []
    candidates = [
        make_timed_candidate("a", -0.1, verify=lambda *_: calls.append("a")),
        make_timed_candidate("b", -0.1),
    ]
    worker = make_worker(stimuli, tmp_path, candidates=candidates)
    for batch_size in (8, 4, 8):
        recipe = Recipe(**SMALL_RECIPE_FIELDS | {"batch_size": batch_size})
        assert worker.get_slots(recipe, data)[0].tags == {"kernels": "a b"}
    assert calls == ["a"]


def run_selection(outcomes, shape="shape", device_name="A100"):
    """Return a new worker's selection, and the combinations that it measured."""
    measured = []

    def measure_seconds(names):
        measured.append("".join(names))
        for name in names:
            if isinstance(outcomes[name], Exception):
                raise outcomes[name]
        return 1.0 + sum(outcomes[name] for name in names)

    selected = KernelSelector({"device": device_name}, CPU).select(
        shape, dict.fromkeys(outcomes, 0), measure_seconds
    )
    return "".join(selected.names), measured


OUTCOMES = {"a": -0.1, "b": 0.3, "c": MismatchError("differs"), "d": -0.1}


def test_cached_selection_is_verified_without_search():
    searched = ("ad", ["", "a", "ab", "ac", "ad"])
    assert run_selection(OUTCOMES) == searched
    assert run_selection(OUTCOMES) == ("ad", ["ad"])
    assert run_selection(OUTCOMES, shape="other") == run_selection(OUTCOMES, device_name="H100") == searched


def test_failing_cached_candidate_is_rejected():
    run_selection(OUTCOMES)
    assert run_selection(OUTCOMES | {"a": RuntimeError()})[0] == "d"


def test_error_other_than_mismatch_is_not_cached():
    assert run_selection({"a": torch.OutOfMemoryError()})[0] == ""
    assert run_selection({"a": -0.1})[0] == "a"


@pytest.mark.parametrize("content", [b"", b"\0" * 64, b"{}"])
def test_corrupt_cache_is_rebuilt(selection_cache, content):
    expected = run_selection(OUTCOMES)
    for path in selection_cache.iterdir():
        path.write_bytes(content)
    assert run_selection(OUTCOMES) == expected
    assert run_selection(OUTCOMES) == ("ad", ["ad"])


def test_selection_works_without_writable_cache(selection_cache):
    selection_cache.parent.parent.write_text("a file")
    assert run_selection(OUTCOMES)[0] == "ad"


def test_candidate_with_fatal_device_error_is_skipped_by_next_worker(monkeypatch):
    outcomes = {"a": RuntimeError("illegal memory access"), "b": -0.1}
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="illegal"):
        patch.setattr(selection, "synchronize", raise_error)
        run_selection(outcomes)
    assert run_selection(outcomes) == ("b", ["b"])


def test_plain_step_error_propagates():
    with pytest.raises(RuntimeError, match="no kernel image"):
        KernelSelector({}, CPU).select("shape", {"a": 0}, raise_error)


def test_time_call_returns_seconds_per_call(monkeypatch):
    counts = Counter()
    monkeypatch.setattr(selection.time, "perf_counter", lambda: 0.004 * counts["calls"])
    assert selection.time_call(lambda: counts.update(calls=1), CPU) == pytest.approx(0.004)
