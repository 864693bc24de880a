"""The CPU sweep in stock Tune: a function trainable, a DataLoader, an eager loop, the MLflow callback.

It has texbias's images, network, schedule and evaluations.
python -m benchmarks.stock_tune DATA STIMULI STEPS OUT [LR,LR…]

With learning rates, it trains one run for each. If OUT has the sweep, it is restored.
"""

import itertools
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import v2

import texbias.tracking  # noqa: F401 - disables MLflow's telemetry
from texbias import Recipe
from texbias.data.loading.augment import IMAGENET_MEAN, IMAGENET_STD
from texbias.measures.decisions import compute_balanced_accuracy
from texbias.models.architectures.small_cnn import build_small_cnn
from texbias.training.loop import get_evaluation_steps
from texbias.training.optimiser import compute_learning_rate

AXES = {"lr": [0.01, 0.03, 0.1, 0.3], "lr_wd": [1e-5, 1e-4, 1e-3]}
RESOLUTION, BATCH_SIZE = 64, 64


class ImageFileDataset(Dataset):
    def __init__(self, samples: list[tuple[str, int]], *crop: Any) -> None:
        self.samples = samples
        self.transform = v2.Compose(
            [*crop, v2.ToImage(), v2.ToDtype(torch.float32, True), v2.Normalize(IMAGENET_MEAN, IMAGENET_STD)]
        )

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        file, label = self.samples[index]
        return self.transform(Image.open(file).convert("RGB")), label


@torch.no_grad()
def compute_accuracy(model: torch.nn.Module, images: ImageFileDataset) -> float:
    decisions = torch.cat([model(inputs).argmax(1) for inputs, _ in DataLoader(images, BATCH_SIZE)])
    return compute_balanced_accuracy(decisions.numpy(), np.array([label for _, label in images.samples]))


def train(config: dict[str, Any], samples: dict[str, list[tuple[str, int]]]) -> None:
    from ray import tune

    recipe = Recipe(**config)
    torch.manual_seed(0)
    model = build_small_cnn(1 + max(label for _, label in samples["train"]))
    groups: list[dict[str, Any]] = [
        {
            "params": [weight for weight in model.parameters() if weight.ndim > 1],
            "weight_decay": recipe.effective_weight_decay,
        },
        {"params": [weight for weight in model.parameters() if weight.ndim == 1]},
    ]
    optimiser = torch.optim.SGD(groups, recipe.lr, momentum=0.9)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimiser, lambda step: compute_learning_rate(recipe, step) / recipe.lr
    )
    # No loader processes: every core already has a trial.
    loader = DataLoader(
        ImageFileDataset(samples["train"], v2.RandomResizedCrop(RESOLUTION), v2.RandomHorizontalFlip()),
        BATCH_SIZE,
        True,
        drop_last=True,
    )
    eval_datasets = {
        "val_accuracy": ImageFileDataset(
            samples["val"], v2.Resize(round(RESOLUTION * 256 / 224)), v2.CenterCrop(RESOLUTION)
        ),
        "shape_accuracy": ImageFileDataset(samples["stimuli"], v2.Resize(RESOLUTION)),
    }
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    for step, (inputs, labels) in zip(range(1, recipe.steps + 1), batches, strict=False):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs), labels).backward()
        optimiser.step()
        schedule.step()
        if step in get_evaluation_steps(recipe.steps):
            model.eval()
            tune.report({name: compute_accuracy(model, images) for name, images in eval_datasets.items()})
            model.train()


def main(data: Path, stimuli: Path, steps: int, output_directory: Path, axes: dict[str, list[float]]) -> None:
    from ray import tune
    from ray.air.integrations.mlflow import MLflowLoggerCallback

    from texbias.data.sampling.subset import select_subset
    from texbias.data.sources.image_directory import DirectorySource
    from texbias.execution.local_ray import start_local_ray
    from texbias.planning.devices import Devices
    from texbias.training.labeling import build_head

    subset = select_subset(DirectorySource(data), False, 1000)
    head = build_head("superclass", subset.labels)
    samples: dict[str, list[tuple[str, int]]] = {
        split: list(zip(listing.image_ids, head.compute_targets(subset.labels, split).tolist(), strict=True))
        for split, listing in subset.listings.items()
    }
    index_by_name = {name: index for index, name in enumerate(head.output_names)}
    samples["stimuli"] = [
        (str(file), index_by_name.get(file.parent.name, -1)) for file in stimuli.glob("*/*.*")
    ]
    space = {name: tune.grid_search(values) for name, values in axes.items()} | {"steps": steps}
    callback = MLflowLoggerCallback(f"sqlite:///{output_directory}/mlflow.db", experiment_name="peer")
    os.chdir(output_directory)
    with start_local_ray(Devices("cpu", os.cpu_count() or 1)):
        run_config = tune.RunConfig(
            name="peer", storage_path=str(output_directory), callbacks=[callback], verbose=0
        )
        trainable, path = tune.with_parameters(train, samples=samples), str(output_directory / "peer")
        if tune.Tuner.can_restore(path):
            results = tune.Tuner.restore(path, trainable, param_space=space).fit()
        else:
            results = tune.Tuner(trainable, param_space=space, run_config=run_config).fit()
    assert not results.errors, results.errors[0]
    print(results.get_dataframe().val_accuracy.max())


if __name__ == "__main__":
    axes = {"lr": list(map(float, sys.argv[5].split(","))), "lr_wd": [1e-4]} if sys.argv[5:] else AXES
    main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve(), int(sys.argv[3]), Path(sys.argv[4]), axes)
