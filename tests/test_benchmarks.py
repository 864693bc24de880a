import pytest
import torch

from benchmarks import gpu, gpu_peer
from tests.support import DEVICE
from texbias import Recipe
from texbias.training.runtime.step_parts import Candidate

RECIPE = Recipe(arch="small_cnn", resolution=32, batch_size=16)


def test_gpu_benchmark_runs_on_the_available_device(tmp_path):
    combinations = [[Candidate("unchanged", lambda parts: None)]]
    _, step, _, loop, *_, candidate_row = gpu.compare_with_peers(
        "small", RECIPE, tmp_path, DEVICE, 0.1, ["eager"], combinations
    )
    assert loop["ratio"] == loop["ours"] / loop["peer"] > 0
    assert candidate_row["peer"] == step["ours"]


def test_rows_are_yielded_before_a_later_row_fails(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_peer, "measure_throughput", lambda *_: 1 / 0)
    rows = gpu.compare_with_peers("small", RECIPE, tmp_path, torch.device("cpu"), 0.1, ["eager"])
    assert next(rows)["ours"] > 0
    with pytest.raises(ZeroDivisionError):
        list(rows)


@pytest.mark.parametrize(("only", "candidates"), [("", ["pool,typo"]), ("typo", [])])
def test_unknown_row_or_candidate_name_exits(only, candidates):
    with pytest.raises(SystemExit, match="'typo'"):
        next(gpu.run_benchmark([only], 1, ["graphed"], candidates))


@pytest.mark.cluster
def test_shared_loop_is_timed_with_equal_and_distinct_seeds(tmp_path, monkeypatch):
    build_slots = gpu.Backend.build_slots
    monkeypatch.setattr(gpu.Backend, "build_slots", lambda *a: [build_slots(*a)[0] for _ in range(2)])
    monkeypatch.setattr(gpu_peer, "measure_throughput", lambda *_: 1)
    _, *rows = gpu.compare_with_peers("small", RECIPE, tmp_path, torch.device("cpu"), 0.01, ["graphed"])
    kinds = [row["work"].removeprefix("small: ").partition(",")[0] for row in rows]
    assert kinds == ["step", "shared by 2", "loop", "loop with distinct seeds"]
