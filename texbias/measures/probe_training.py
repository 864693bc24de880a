"""Training many linear probes on the same features at once."""

import math

import numpy as np
import torch
import torch.nn.functional as F

from texbias.measures.disk_matrix import DiskMatrix, iterate_squared_distances, split_row_blocks

EPOCHS, BATCH_SIZE = 90, 64
_BETAS, _EPSILON = (0.9, 0.999), 1e-8


def prepare_probe_inputs(features: DiskMatrix) -> torch.Tensor:
    """Centre the features and scale them to a mean square of 1, so that one lr range suits any layer."""
    if features.column_count <= len(features):
        values = features[:].double()
        values -= values.mean(0)
    else:
        values = _project_to_row_span(features)
    rms = values.square().mean().sqrt()
    return (values / rms if rms > 0 else values).float()


def _project_to_row_span(features: DiskMatrix) -> torch.Tensor:
    """The rows' coordinates in the space that they span: a square matrix that preserves their distances.

    A linear probe loses no information. The axes are random, because Adam scales each coordinate's step,
    which along principal axes would whiten the features.
    """
    count, blocks = len(features), split_row_blocks(features)
    squares = torch.zeros(count, count, dtype=torch.float64, device=features.device)
    for index, block in enumerate(blocks):
        strip = torch.cat(list(iterate_squared_distances(features, blocks[index:])), 1)
        squares[block, block.start :], squares[block.start :, block] = strip, strip.T
    products = (squares.mean(0) + squares.mean(1, keepdim=True) - squares.mean() - squares) / 2
    eigenvalues, eigenvectors = torch.linalg.eigh(products)
    # The symmetric root does not depend on the signs that the solver gives the eigenvectors.
    root = (eigenvectors * eigenvalues.clamp(min=0).sqrt()) @ eigenvectors.T
    random = torch.from_numpy(np.random.RandomState(0).standard_normal((count, count)))
    return root @ torch.linalg.qr(random).Q.to(root.device)


def train_probes(
    inputs: torch.Tensor, targets: np.ndarray, val_mask: np.ndarray, rates: np.ndarray, decays: np.ndarray
) -> np.ndarray:
    """Each probe's validation accuracy after each epoch. A probe has a row of `targets`, a rate and a decay.

    This is `torch.optim.Adam` from zero weights, written out so that all the probes share each operation.
    """
    device, class_count = inputs.device, int(targets.max()) + 1
    inputs = F.pad(inputs, (0, 1), value=1)  # for the bias
    labels, is_val = torch.from_numpy(targets).to(device), torch.from_numpy(val_mask).to(device)
    train, val = inputs[~is_val], inputs[is_val].T.contiguous()
    train_targets, val_targets = F.one_hot(labels[:, ~is_val].T, class_count).float(), labels[:, is_val]
    rate, decay = (inputs.new_tensor(values.repeat(class_count))[:, None] for values in (rates, decays))
    weights, mean, square = inputs.new_zeros(3, len(targets) * class_count, inputs.shape[1])

    random, step, accuracies = np.random.RandomState(0), 0, []
    for _ in range(EPOCHS):
        for rows in torch.from_numpy(random.permutation(len(train))).to(device).split(BATCH_SIZE):
            step, batch = step + 1, train[rows]
            errors = (batch @ weights.T).view(len(rows), -1, class_count).softmax(2).sub_(train_targets[rows])
            gradient = (weights * decay).addmm_(errors.flatten(1).T, batch, alpha=1 / len(rows))
            mean.lerp_(gradient, 1 - _BETAS[0])
            square.lerp_(gradient.square_(), 1 - _BETAS[1])
            mean_correction, square_correction = 1 - _BETAS[0] ** step, math.sqrt(1 - _BETAS[1] ** step)
            scale = torch.sqrt(square, out=gradient).add_(_EPSILON * square_correction)
            update = torch.div(mean, scale, out=scale)
            weights.addcmul_(update, rate, value=-square_correction / mean_correction)
        predictions = (weights @ val).view(len(targets), class_count, -1).max(1).indices
        accuracies.append((predictions == val_targets).sum(1))
    return torch.stack(accuracies, 1).cpu().numpy() / val_targets.shape[1]
