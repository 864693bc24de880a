"""Stock PyTorch training steps, on a batch that is already on the device, so they exclude data loading.

eager: ffcv-imagenet's step, with fp16 autocast, GradScaler, channels-last and cudnn.benchmark.
compiled: the same under torch.compile.
graphed: torch.compile(mode="reduce-overhead"), bfloat16, channels-last and fused SGD.
"""

from collections.abc import Callable

import torch

from texbias import Recipe
from texbias.models.build import build_model
from texbias.training.kernels.selection import time_call

CLASS_COUNT = 16


def build_step(recipe: Recipe, peer: str, device: torch.device) -> Callable[[], None]:
    is_graphed, is_gpu, resolution = peer == "graphed", device.type == "cuda", recipe.resolution
    precision = torch.bfloat16 if is_graphed else torch.float16
    model = build_model(recipe.arch, CLASS_COUNT, resolution).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    torch.compiler.reset()  # or earlier rows would make this one compile for dynamic shapes
    forward = (
        model if peer == "eager" else torch.compile(model, mode="reduce-overhead" if is_graphed else None)
    )
    optimiser = torch.optim.SGD(
        model.parameters(), 1e-3, 0.9, weight_decay=recipe.effective_weight_decay, fused=is_graphed or None
    )
    scaler = torch.amp.GradScaler(enabled=is_gpu and not is_graphed)
    inputs = torch.randn(recipe.batch_size, resolution, resolution, 3, device=device).permute(0, 3, 1, 2)
    inputs = inputs.to(precision) if is_gpu else inputs
    labels = torch.randint(CLASS_COUNT, (recipe.batch_size,), device=device)

    def step() -> None:
        optimiser.zero_grad(set_to_none=True)
        with torch.autocast(device.type, precision, enabled=is_gpu):
            loss = torch.nn.functional.cross_entropy(forward(inputs), labels)
        scaler.scale(loss).backward()
        scaler.step(optimiser)
        scaler.update()

    return step


def measure_throughput(recipe: Recipe, peer: str, device: torch.device) -> float:
    """Return the images per second of the warm step."""
    torch.backends.cudnn.benchmark = True
    step = build_step(recipe, peer, device)
    for _ in range(5):  # compiling, cuDNN's choice of algorithms, and capture
        step()
    seconds = time_call(step, device)
    torch.compiler.reset()  # frees its graphs
    return recipe.batch_size / seconds
