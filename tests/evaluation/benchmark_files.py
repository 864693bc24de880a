"""A small benchmark in the toolbox's layout, and a network to score on it."""

import numpy as np
import torch
from torch import nn

from tests.support import make_noise_image, save_image

KINDS = {"cat": 0, "dog": 2, "airplane": 3}
HEADER = "subj,Session,trial,rt,object_response,category,condition,imagename"


def write_benchmark(root, datasets=("colour", "edge"), seed=0):
    """Each dataset has 12 images and three people, whose rows are in different orders."""
    for dataset in datasets:
        random, images = np.random.default_rng([seed, len(dataset)]), []
        for index in range(12):
            category = list(KINDS)[index % 3]
            if dataset == "edge":
                condition, image_id = "0", f"{category}{index}.png"
                path = f"{category}/{image_id}"
            else:
                condition, image_id = ("cr", "bw")[index % 2], f"n0{index % 2}_{index // 2}.png"
                path = f"dnn/session-1/{index:04}_cl_dnn_{condition}_{category}_10_{image_id}"
            save_image(
                make_noise_image(KINDS[category], random, (32, 32)), root / "datasets" / dataset / path
            )
            images.append((category, condition, image_id))
        (directory := root / "raw-data" / dataset).mkdir(parents=True, exist_ok=True)
        for person in (1, 2, 3):
            lines = [HEADER]
            for trial, (category, condition, image_id) in enumerate(random.permutation(images)):
                response = category if random.random() < 0.6 else random.choice(["na", "oven"])
                name = f"{trial:04}_cl_s0{person}_{condition}_{category}_10_{image_id}"
                lines.append(f"subject-0{person},1,{trial},0.8,{response},{category},{condition},{name}")
            (directory / f"{dataset}_subject-0{person}_session_1.csv").write_text("\n".join(lines))
    return root


def build_network(output_count=1000, seed=0):
    """Its decisions vary between the benchmark's images."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        network = nn.Sequential(
            nn.AdaptiveAvgPool2d(8), nn.InstanceNorm2d(3), nn.Flatten(), nn.Linear(192, output_count)
        )
    network[-1].weight.data *= 10
    return network.eval()
