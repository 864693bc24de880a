"""Ranks are threads here, connected by gloo. tests/sweep/test_distributed.py runs them as Ray actors."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.stylize.published import write_adain_weights
from tests.support import SMALL_RECIPE_FIELDS, make_dataset, make_worker, train_run
from texbias import Recipe
from texbias.config.components import Component
from texbias.errors import InputError
from texbias.storage.tensor_files import deserialize_tensors, serialize_tensors
from texbias.training.batches import iterate_batches
from texbias.training.loop import TrainingRun
from texbias.training.rank_group import RankGroup, RankLeftError
from texbias.training.replica import Replica

FIELDS = SMALL_RECIPE_FIELDS | {"batch_size": 12, "steps": 3, "lr": 0.002, "evaluations": 1}


@pytest.fixture(scope="module")
def cache_path(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="module")
def data(dataset_path, cache_path):
    return make_dataset(dataset_path, cache_path)


@pytest.fixture(scope="module")
def workers(stimuli, cache_path):
    return [make_worker(stimuli, cache_path, plain=True) for _ in range(4)]


def run_ranks(function, size):
    store = dist.HashStore()

    def run_rank(rank):
        return function(RankGroup(store, rank, size, "127.0.0.1", torch.device("cpu")))

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(run_rank, range(size)))


def train_ranks(data, workers, checkpoint=None, stop_step=None, **fields):
    recipe = Recipe(**FIELDS | fields)
    runs = [TrainingRun(recipe, data, worker) for worker in workers[: recipe.gpus]]
    if checkpoint:
        runs[0].restore_checkpoint(checkpoint)

    def train_rank(group):
        run = runs[group.rank]
        with suppress(RankLeftError), group.participate():
            if group.rank:
                return run.follow(group)
            run.join_ranks(group)
            run.checkpoint_requested = bool(stop_step)
            for can_checkpoint in run.train():
                if can_checkpoint and run.step == stop_step:
                    return deserialize_tensors(serialize_tensors(run.create_checkpoint()))

    return runs, run_ranks(train_rank, recipe.gpus)[0]


def get_state(run):
    return [tensor.detach().clone() for tensor in run._slot.objective.get_state_tensors()]


@pytest.mark.parametrize(
    "fields",
    [
        {"gpus": 2},
        {"gpus": 3, "grad_clip": 0.1, "mixup": 1, "cutmix": 1, "ema": 0.5},
        {"gpus": 2, "part_size": 3, "optimiser": "lars", "lr": 1},
        {"gpus": 2, "objective": "rotation"},
        {"gpus": 2, "objective": "exemplar", "part_size": 6, "steps": 1},
        {"gpus": 2, "objective": "simclr(width=16)", "part_size": 6, "steps": 1},
        {"gpus": 2, "objective": "dino(width=16, prototypes=8, local_crops=1, batch_norm=True)", "lr": 1e-4},
    ],
    ids=str,
)
def test_ranks_match_single_process_with_same_part_size(data, workers, fields):
    runs, _ = train_ranks(data, workers, **fields)
    single_fields = FIELDS | fields | {"gpus": 1, "part_size": runs[0].recipe.effective_part_size}
    expected = train_run(data, workers[-1], **single_fields)
    assert runs[0].recipe.compute_key("") == expected.recipe.compute_key("")
    torch.testing.assert_close(get_state(runs[0]), get_state(expected), atol=1e-4, rtol=1e-4)
    assert runs[0].curve[-1][1]["train_loss"] == pytest.approx(expected.curve[-1][1]["train_loss"], rel=1e-5)
    for run in runs[1:] if "ema" not in fields else ():
        torch.testing.assert_close(get_state(run), get_state(runs[0]), atol=0, rtol=0)


@pytest.mark.parametrize("name", ["adversarial", "debiased"])
def test_ranks_of_randomised_objectives_stay_equal(data, workers, name, tmp_path):
    files = zip(("decoder", "encoder"), write_adain_weights(tmp_path)[0], strict=True)
    objective = Component(name, **dict(files) if name == "debiased" else {"steps": 1})
    runs, _ = train_ranks(data, workers, gpus=2, objective=objective, steps=1)
    torch.testing.assert_close(*map(get_state, runs), atol=0, rtol=0)
    counters = [tensor for tensor in get_state(runs[0]) if not tensor.is_floating_point()]
    assert {int(counter) for counter in counters} == {2}  # each batch norm has seen both parts


@pytest.mark.parametrize("optimiser", ["muon", "torch.optim:RMSprop"])
def test_resumed_ranks_give_identical_state(data, workers, optimiser):
    expected = get_state(train_ranks(data, workers, gpus=2, optimiser=optimiser)[0][0])
    _, checkpoint = train_ranks(data, workers, stop_step=1, gpus=2, optimiser=optimiser)
    assert checkpoint["step"] == 1
    for run in train_ranks(data, workers, checkpoint, gpus=2, optimiser=optimiser)[0]:
        torch.testing.assert_close(get_state(run), expected, atol=0, rtol=0)


@pytest.mark.parametrize(
    "fields",
    [
        {
            "crop": "mild",
            "colour": 0.5,
            "blur": 0.5,
            "noise": 0.5,
            "sobel": 0.5,
            "rotate": 0.5,
            "cutout": 0.5,
        },
        {"augment": "randaugment", "mixup": 1, "erasing": 0.5, "erasing_fill": "noise", "repeats": 3},
        {"augment": "augmix", "cutmix": 1, "label_smoothing": 0.1},
        {"augment": "trivialaugment", "blur_schedule": "dvd", "colour_schedule": "dvd"},
        {"contrast_schedule": "dvd", "dvd_months": 10, "dvd_beta": 0.01},
        {"contrast_schedule": "0.2:1"},
    ],
    ids=str,
)
def test_shards_equal_slices_of_single_process_batches(data, workers, fields):
    worker, recipe = workers[0], Recipe(**FIELDS | fields)
    run, loader = TrainingRun(recipe, data, worker), worker.get_train_loader(data)

    def list_tensors(loader):
        arguments = run._slot.objective, run._problem, loader, worker.backend, run._scorer.normalise, 0
        return [tensor for batch in iterate_batches(recipe, *arguments) for tensor in batch]

    expected = list_tensors(loader)
    for replica in run_ranks(lambda group: Replica(group, nn.Identity()), 3):
        actual = list_tensors(replica.shard_loader(loader, recipe))
        torch.testing.assert_close(*(list(map(replica.select_shard, batch)) for batch in (actual, expected)))


def test_gradient_of_parameter_that_one_rank_uses_is_averaged():
    def synchronise(group):
        used, unused = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2))
        used.grad = torch.tensor([2.0, 4.0]) if group.rank else None
        Replica(group, nn.Identity()).synchronise([used, unused], [])
        return used.grad.tolist(), unused.grad

    assert run_ranks(synchronise, 2) == [([1, 2], None)] * 2


def test_exception_in_one_rank_releases_the_others_and_keeps_the_group():
    def fail_then_sum(group):
        error_type = ArithmeticError if group.rank == 1 else RankLeftError
        with pytest.raises(error_type), group.participate():
            if group.rank == 1:
                raise ArithmeticError
            group.sum_in_place(torch.ones(5))
        return group.sum_in_place(torch.ones(1)).item()

    assert run_ranks(fail_then_sum, 3) == [3, 3, 3]


def test_ranks_have_distinct_random_streams():
    def draw(group):
        generator, replica = torch.Generator().manual_seed(0), Replica(group, nn.Identity())
        values = []
        for step in (0, 1):
            replica.seed_step(generator, 0, step)
            values.append(torch.rand(1, generator=generator).item())
        return values

    assert len({value for values in run_ranks(draw, 3) for value in values}) == 6


def test_gpus_is_in_key_through_part_size():
    recipes = [{}, {"gpus": 2}, {"part_size": 128}, {"gpus": 2, "part_size": 256}, {"gpus": 4}]
    keys = [Recipe(**fields).compute_key("") for fields in recipes]
    assert keys[1] == keys[2] == keys[3] and len(set(keys)) == 3
    assert len({Recipe(objective="adversarial", part_size=8, gpus=n).compute_key("") for n in (1, 2)}) == 2


@pytest.mark.parametrize(
    "fields", [{"gpus": 3}, {"gpus": 512}, {"gpus": 2, "batch_size": 12, "part_size": 4}]
)
def test_uneven_shards_are_refused(fields):
    with pytest.raises(InputError, match=f"multiple of gpus={fields['gpus']}"):
        Recipe(**fields)
