"""A linear readout of frozen features."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

_ITERATIONS = 200


@dataclass(frozen=True)
class LinearReadout:
    """A function from features to logits. `mean` and `scale` standardise the features."""

    mean: torch.Tensor
    scale: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor

    def __call__(self, batch: torch.Tensor) -> torch.Tensor:
        inputs = (batch.flatten(1).to(self.mean) - self.mean) * self.scale
        return F.linear(inputs, self.weight, self.bias).to(batch.device)


def fit_readout(features: torch.Tensor, targets: torch.Tensor, class_count: int) -> LinearReadout:
    """Multinomial logistic regression on standardised features.

    `targets` run from 0 to `class_count` - 1. The penalty is that of scikit-learn's C = 1. The problem is
    convex and starts from zero, so nothing is random.
    """
    with torch.inference_mode(False), torch.autocast(features.device.type, enabled=False):
        inputs = features.detach().flatten(1).to(torch.float32, copy=True)
        std, mean = torch.std_mean(inputs, 0, correction=0)
        # A unit that is constant up to rounding must not be amplified.
        scale = torch.where(std > 1e-6 * mean.abs(), 1 / std, 0)
        inputs.sub_(mean).mul_(scale)
        one_hot_targets = F.one_hot(targets.to(inputs.device, torch.long), class_count).float()
        weight, bias = inputs.new_zeros(class_count, inputs.shape[1]), inputs.new_zeros(class_count)

        def compute_loss() -> torch.Tensor:
            log_probabilities = F.linear(inputs, weight, bias).log_softmax(1)
            errors = log_probabilities.exp() - one_hot_targets
            weight.grad, bias.grad = (errors.T @ inputs + weight) / len(inputs), errors.mean(0)
            return (weight.square().sum() / 2 - (log_probabilities * one_hot_targets).sum()) / len(inputs)

        torch.optim.LBFGS(
            [weight, bias],
            max_iter=_ITERATIONS,
            history_size=10,
            tolerance_grad=1e-5,
            line_search_fn="strong_wolfe",
        ).step(compute_loss)
    return LinearReadout(mean, scale, weight, bias)
