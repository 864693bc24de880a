"""The built-in optimisers, and their schedules."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cache

import torch
from torch import Tensor, nn

from texbias.config.fields import FIELDS
from texbias.config.recipe import Recipe
from texbias.config.schema import ADAPTIVE_OPTIMISERS
from texbias.training import muon
from texbias.training.parameter_groups import find_norm_parameters, find_vector_parameters

_DEFAULT_BETA2 = FIELDS["beta2"].default
_EPSILON, _LAMB_EPSILON, _LAMB_MAX_NORM, _LARS_COEFFICIENT = 1e-8, 1e-6, 1.0, 0.001
_CPU_CHUNK_ELEMENTS = 2**18


def compute_learning_rate(recipe: Recipe, step: int, epoch_steps: int = 1) -> float:
    """Return the learning rate of the zero-based `step`: a linear warm-up, then the schedule."""
    warmup_steps = round(recipe.warmup * recipe.steps)
    if step < warmup_steps:
        return recipe.lr * (step + 1) / warmup_steps
    if recipe.schedule == "cosine":
        angle = math.pi * (step - warmup_steps) / (recipe.steps - warmup_steps)
        return recipe.lr * (1 + math.cos(angle)) / 2
    if recipe.schedule == "step":
        milestones = _parse_milestones(recipe.milestones)
        return recipe.lr * 0.1 ** sum(step >= fraction * recipe.steps for fraction in milestones)
    if recipe.schedule == "exponential":
        return recipe.lr * recipe.lr_decay ** ((step - warmup_steps) / epoch_steps)
    return recipe.lr


@cache
def _parse_milestones(milestones: str) -> list[Fraction]:
    return list(map(Fraction, milestones.split(":")))


@dataclass(frozen=True)
class OptimiserOptions:
    """The optional operations of an update. A step contains only those that its recipes use."""

    has_custom_beta2: bool = False
    clips_gradients: bool = False
    layer_depths: Mapping[Tensor, int] = field(default_factory=dict)  # 0 for a missing parameter


DEFAULT_OPTIONS = OptimiserOptions()


def _group_indices[K: Hashable](
    weights: Sequence[Tensor], get_key: Callable[[Tensor], K]
) -> dict[K, list[int]]:
    groups = defaultdict(list)
    for index, weight in enumerate(weights):
        groups[get_key(weight)].append(index)
    return groups


def _select(tensors: Sequence[Tensor], indices: list[int]) -> list[Tensor]:
    return [tensors[index] for index in indices]


def _split_for_cache(weights: list[Tensor]) -> list[list[Tensor]]:
    """On a CPU, the passes over a chunk of weights find it in the cache. A GPU takes all at once."""
    if not weights[0].is_cpu:
        return [weights]
    chunks, element_count = defaultdict(list), 0
    for weight in weights:
        element_count += weight.numel()
        chunks[element_count // _CPU_CHUNK_ELEMENTS].append(weight)
    return list(chunks.values())


def _compute_norms(tensors: list[Tensor]) -> Tensor:
    return torch.stack(torch._foreach_norm(tensors))


class Optimiser:
    """torch's `SGD`, `Adam`, `AdamW` and `Muon`, and timm's `Lamb` and `Lars`. `momentum` is the first beta.

    Hyperparameters are device tensors, so that one CUDA graph serves every value of them.
    """

    def __init__(self, model: nn.Module, algorithm: str, options: OptimiserOptions = DEFAULT_OPTIONS) -> None:
        self.parameters: list[Tensor] = [p for p in model.parameters() if p.requires_grad]
        self._algorithm, self._options = algorithm, options
        # These get `_norm_decay`. The published recipes of the other algorithms also exempt biases.
        decays_biases = algorithm in ("sgd", "nesterov", "adam")
        self._norm_parameters = (find_norm_parameters if decays_biases else find_vector_parameters)(model)
        self._velocities = {p: torch.zeros_like(p) for p in self.parameters}
        self._second_moments = {
            p: torch.zeros_like(p)
            for p in self.parameters
            if algorithm in ADAPTIVE_OPTIMISERS and not (algorithm == "muon" and self._is_matrix(p))
        }
        device = self.parameters[0].device
        self.lr, self._decay, self._norm_decay, self._momentum, self._step_count = (
            torch.zeros((), device=device) for _ in range(5)
        )
        self._beta2, self._beta2_complement, self._log_beta2, self._max_norm = torch.zeros(4, device=device)
        self._adapts_norms = torch.zeros((), dtype=torch.bool, device=device)
        self._layer_scales = torch.ones(max(options.layer_depths.values(), default=0) + 1, device=device)

    def _is_matrix(self, weight: Tensor) -> bool:
        return muon.is_matrix(weight) and weight not in self._norm_parameters

    def reset(self, recipe: Recipe) -> None:
        self._decay.fill_(recipe.effective_weight_decay)
        self._norm_decay.fill_(recipe.effective_weight_decay * recipe.decay_norms)
        self._adapts_norms.fill_(recipe.decay_norms)
        self._momentum.fill_(recipe.momentum)
        self._beta2.fill_(recipe.beta2)
        self._beta2_complement.fill_(1 - recipe.beta2)
        self._log_beta2.fill_(math.log(recipe.beta2) if recipe.beta2 else -math.inf)
        self._max_norm.fill_(recipe.grad_clip or (_LAMB_MAX_NORM if self._algorithm == "lamb" else math.inf))
        for depth in range(1, len(self._layer_scales)):
            self._layer_scales[depth].fill_(recipe.layer_decay**depth)
        torch._foreach_zero_(self.get_state_tensors())

    def set_learning_rate(self, rate: float) -> None:
        self.lr.fill_(rate)

    def get_state_tensors(self) -> list[Tensor]:
        adam_state = [*self._second_moments.values(), self._step_count] if self._second_moments else []
        return [*self._velocities.values(), *adam_state]

    @torch.no_grad()
    def step(self) -> None:
        """Apply the gradients, and set them to None."""
        gradient_by_weight = {p: p.grad for p in self.parameters if p.grad is not None}
        if self._options.clips_gradients or self._algorithm == "lamb":
            gradients = list(gradient_by_weight.values())
            total_norm = _compute_norms(gradients).norm()
            torch._foreach_mul_(gradients, (self._max_norm / (total_norm + 1e-6)).clamp(max=1))
        self._apply_gradients(gradient_by_weight)
        for parameter in self.parameters:
            parameter.grad = None

    def _apply_gradients(self, gradient_by_weight: dict[Tensor, Tensor]) -> None:
        if self._second_moments:
            self._step_count += 1
        for weights in _split_for_cache(list(gradient_by_weight)):
            self._update_weights(weights, [gradient_by_weight[weight] for weight in weights])

    def _update_weights(self, weights: list[Tensor], gradients: list[Tensor]) -> None:
        # Each returns the tensors to subtract from `weights`, and may overwrite `gradients`.
        updates = getattr(self, f"_compute_{self._algorithm}_updates")(weights, gradients)
        if self._options.layer_depths:
            for depth, indices in _group_indices(weights, self._get_depth).items():
                torch._foreach_mul_(_select(updates, indices), self._layer_scales[depth])
        torch._foreach_sub_(weights, updates)

    def _get_depth(self, weight: Tensor) -> int:
        return self._options.layer_depths.get(weight, 0)

    def _get_decay(self, is_norm: bool) -> Tensor:
        return self._norm_decay if is_norm else self._decay

    def _add_decay(self, tensors: Sequence[Tensor], weights: list[Tensor]) -> None:
        for is_norm, indices in _group_indices(weights, self._norm_parameters.__contains__).items():
            decay_terms = torch._foreach_mul(_select(weights, indices), self._get_decay(is_norm))
            torch._foreach_add_(_select(tensors, indices), decay_terms)

    def _apply_decoupled_decay(self, weights: list[Tensor]) -> None:
        groups = _group_indices(weights, lambda p: (p in self._norm_parameters, self._get_depth(p)))
        factors = [1 - self.lr * self._get_decay(is_norm) * self._layer_scales for is_norm in (False, True)]
        for (is_norm, depth), indices in groups.items():
            torch._foreach_mul_(_select(weights, indices), factors[is_norm][depth])

    def _update_velocities(self, weights: list[Tensor], gradients: Sequence[Tensor]) -> list[Tensor]:
        velocities = [self._velocities[weight] for weight in weights]
        torch._foreach_mul_(velocities, self._momentum)
        torch._foreach_add_(velocities, list(gradients))
        return velocities

    def _compute_nesterov_directions(self, weights: list[Tensor], gradients: list[Tensor]) -> list[Tensor]:
        directions = torch._foreach_mul(self._update_velocities(weights, gradients), self._momentum)
        torch._foreach_add_(directions, gradients)
        return list(directions)

    def _compute_sgd_updates(self, weights: list[Tensor], gradients: list[Tensor]) -> Sequence[Tensor]:
        velocities = self._update_velocities(weights, gradients)
        self._add_decay(velocities, weights)
        return torch._foreach_mul(velocities, self.lr)

    def _compute_nesterov_updates(self, weights: list[Tensor], gradients: list[Tensor]) -> Sequence[Tensor]:
        self._add_decay(gradients, weights)
        updates = self._compute_nesterov_directions(weights, gradients)
        torch._foreach_mul_(updates, self.lr)
        return updates

    def _compute_adam_updates(self, weights: list[Tensor], gradients: list[Tensor]) -> Sequence[Tensor]:
        self._add_decay(gradients, weights)
        return self._compute_moment_ratios(weights, gradients, self.lr)

    def _compute_adamw_updates(self, weights: list[Tensor], gradients: list[Tensor]) -> Sequence[Tensor]:
        self._apply_decoupled_decay(weights)
        return self._compute_moment_ratios(weights, gradients, self.lr)

    def _compute_lamb_updates(self, weights: list[Tensor], gradients: list[Tensor]) -> Sequence[Tensor]:
        updates = self._compute_moment_ratios(weights, gradients, 1.0, _LAMB_EPSILON)
        self._add_decay(updates, weights)
        for is_norm, indices in _group_indices(weights, self._norm_parameters.__contains__).items():
            weight_norms, norms = (_compute_norms(_select(each, indices)) for each in (weights, updates))
            ratios = self._mask_trust_ratios(weight_norms / norms, weight_norms, norms, is_norm)
            torch._foreach_mul_(_select(updates, indices), (ratios * self.lr).unbind())
        return updates

    def _compute_lars_updates(self, weights: list[Tensor], gradients: list[Tensor]) -> Sequence[Tensor]:
        for is_norm, indices in _group_indices(weights, self._norm_parameters.__contains__).items():
            group_weights, group_gradients = _select(weights, indices), _select(gradients, indices)
            weight_norms, norms = _compute_norms(group_weights), _compute_norms(group_gradients)
            denominators = norms + self._get_decay(is_norm) * weight_norms + _EPSILON
            ratios = _LARS_COEFFICIENT * weight_norms / denominators
            ratios = self._mask_trust_ratios(ratios, weight_norms, norms, is_norm)
            self._add_decay(group_gradients, group_weights)
            torch._foreach_mul_(group_gradients, ratios.unbind())
        return torch._foreach_mul(self._update_velocities(weights, gradients), self.lr)

    def _mask_trust_ratios(
        self, ratios: Tensor, weight_norms: Tensor, norms: Tensor, is_norm: bool
    ) -> Tensor:
        """Return 1 for a zero tensor, and for one that is exempt from weight decay."""
        is_adapted = (weight_norms > 0) & (norms > 0)
        return ratios.where(is_adapted & self._adapts_norms if is_norm else is_adapted, 1)

    def _compute_muon_updates(self, weights: list[Tensor], gradients: list[Tensor]) -> Sequence[Tensor]:
        """Matrices get Muon's update, and the other parameters AdamW's."""
        self._apply_decoupled_decay(weights)
        updates: dict[int, Tensor] = {}
        for is_matrix, indices in _group_indices(weights, self._is_matrix).items():
            group = _select(weights, indices), _select(gradients, indices)
            if is_matrix:
                muon.orthogonalise_in_place(group_updates := self._compute_nesterov_directions(*group))
                torch._foreach_mul_(group_updates, self.lr)
            else:
                group_updates = self._compute_moment_ratios(*group, self.lr)
            updates.update(zip(indices, group_updates, strict=True))
        return [updates[index] for index in range(len(weights))]

    def _compute_moment_ratios(
        self, weights: list[Tensor], gradients: list[Tensor], scale: Tensor | float, epsilon: float = _EPSILON
    ) -> list[Tensor]:
        """Update Adam's moments, and return `scale` times its bias-corrected direction."""
        second_moments = [self._second_moments[weight] for weight in weights]
        if self._options.has_custom_beta2:  # it takes one more pass, because `addcmul` scales by a constant
            torch._foreach_mul_(second_moments, self._beta2)
            scaled_gradients = torch._foreach_mul(gradients, self._beta2_complement)
            torch._foreach_addcmul_(second_moments, scaled_gradients, gradients)
        else:
            torch._foreach_mul_(second_moments, _DEFAULT_BETA2)
            torch._foreach_addcmul_(second_moments, gradients, gradients, 1 - _DEFAULT_BETA2)
        torch._foreach_mul_(gradients, 1 - self._momentum)
        first_moments = self._update_velocities(weights, gradients)
        denominators = torch._foreach_sqrt(second_moments)
        torch._foreach_mul_(denominators, (-torch.expm1(self._step_count * self._log_beta2)).rsqrt())
        torch._foreach_add_(denominators, epsilon)
        ratios = torch._foreach_div(first_moments, denominators)
        torch._foreach_mul_(ratios, scale / (1 - self._momentum**self._step_count))
        return list(ratios)
