"""A user's loss function as an objective."""

from torch import Tensor, nn

from texbias.training.objectives.base import LossFunction, Objective
from texbias.training.step_config import StepConfig


class LossFunctionObjective(Objective):
    def __init__(self, loss_function: LossFunction) -> None:
        self.loss_function = loss_function

    def build_modules(self, step_config: StepConfig) -> nn.ModuleDict:
        """A loss that is a module moves to the device with the model, and its parameters are trained."""
        modules = super().build_modules(step_config)
        if isinstance(self.loss_function, nn.Module):
            modules["loss"] = self.loss_function
        return modules

    def compute_loss(self, inputs: Tensor, targets: Tensor) -> Tensor:
        return self.loss_function(self.compute_outputs(inputs), targets)
