"""Activations that exceed memory: stored in a temporary file, and compared block by block."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch

from texbias.io.files import require_disk_space

# Two blocks are in memory at a time.
BLOCK_BYTES = 2**28
_MAX_BLOCK_ROWS = 1024

# A float32 product gives a squared distance with an error of about 1e-6 of the squared norms. Distances under
# this fraction of the norms are recomputed from the differences.
_CANCELLATION_THRESHOLD = 1e-2


class DiskMatrix:
    """A float32 matrix with a row for each image."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(prefix="texbias-")  # noqa: SIM115 - see `close`
        self._row_count, self.column_count, self.device = 0, 0, torch.device("cpu")

    def append(self, values: torch.Tensor) -> "DiskMatrix":
        self.column_count, self.device = values.shape[1], values.device
        require_disk_space(Path(tempfile.gettempdir(), "activations"), 4 * values.numel(), "The next batch")
        self._file.seek(4 * self.column_count * self._row_count)
        self._file.write(values.to("cpu", torch.float32).contiguous().numpy().data)
        self._row_count += len(values)
        return self

    def __len__(self) -> int:
        return self._row_count

    def __getitem__(self, rows: slice) -> torch.Tensor:
        return self.read_rows(rows, torch.empty(len(range(self._row_count)[rows]), self.column_count))

    def read_rows(self, rows: slice, buffer: torch.Tensor) -> torch.Tensor:
        start, stop, _ = rows.indices(self._row_count)
        values = buffer[: stop - start]
        self._file.seek(4 * self.column_count * start)
        self._file.readinto(values.numpy().data)
        return values.to(self.device)

    def close(self) -> None:
        self._file.close()

    def __del__(self) -> None:
        self.close()


def split_row_blocks(*matrices: DiskMatrix) -> list[slice]:
    count = len(matrices[0])
    size = max(1, min(_MAX_BLOCK_ROWS, BLOCK_BYTES // (4 * max(matrix.column_count for matrix in matrices))))
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def iterate_squared_distances(matrix: DiskMatrix, blocks: Sequence[slice]) -> Iterator[torch.Tensor]:
    """Yield the squared distances from the rows of `blocks[0]` to those of each block, in float64."""
    left = matrix[blocks[0]]
    origin = left.mean(0)  # an offset that the rows share would increase the cancellation error
    left -= origin
    left_norms = _compute_squared_norms(left)
    buffer = torch.empty(left.shape)  # allocating each block would cost more than reading it
    for block in blocks:
        right = left if block == blocks[0] else matrix.read_rows(block, buffer).sub_(origin)
        norms = left_norms[:, None] + _compute_squared_norms(right)
        squares = norms - 2 * (left @ right.T).double()
        is_near = squares < _CANCELLATION_THRESHOLD * norms
        for row in is_near.any(1).nonzero().flatten().tolist():
            squares[row, is_near[row]] = _compute_squared_norms(right[is_near[row]].sub_(left[row]))
        yield squares


def _compute_squared_norms(values: torch.Tensor) -> torch.Tensor:
    # `sum` uses pairwise summation, which is more precise than `norm` on long rows.
    return torch.cat([rows.square().sum(1) for rows in values.split(1 + 2**16 // values.shape[1])]).double()


def find_best_partners(
    matrices: Sequence[DiskMatrix], compute_costs: Callable[..., Sequence[torch.Tensor]], count: int = 1
) -> torch.Tensor:
    """For each cost and row, the indices of the `count` rows of lowest cost: (costs, rows, count).

    `compute_costs(left, right, *distances)` gets two slices of rows and each matrix's Euclidean distances
    between them. Each cost must be symmetric. Pairs with a non-finite cost are excluded, and the result is
    padded with -1.
    """
    blocks = split_row_blocks(*matrices)
    best: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def merge_costs(rows: slice, columns: slice, cost: torch.Tensor) -> None:
        padding = cost.new_full((*cost.shape[:2], count), torch.inf)
        no_partners = torch.full_like(padding, -1, dtype=torch.long)
        best_costs, partners = best.get(rows.start, (padding, no_partners))
        lowest, indices = cost.topk(min(count, cost.shape[2]), largest=False)
        lowest, order = torch.cat([best_costs, lowest], 2).sort(stable=True)
        partners = torch.cat([partners, indices + columns.start], 2).gather(2, order)
        best[rows.start] = lowest[..., :count], partners[..., :count]

    for index, left in enumerate(blocks):
        rest = blocks[index:]
        strips = [[tile.sqrt_() for tile in iterate_squared_distances(matrix, rest)] for matrix in matrices]
        for right, *distances in zip(rest, *strips, strict=True):
            cost = torch.stack(list(compute_costs(left, right, *distances))).nan_to_num_(torch.inf, torch.inf)
            merge_costs(left, right, cost)
            if right != left:
                merge_costs(right, left, cost.transpose(1, 2))
    return torch.cat([best[block.start][1] for block in blocks], 1)
