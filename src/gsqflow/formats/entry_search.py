"""The inner loops of the search in a codebook.

Minima with their indices are slow in PyTorch, and plain minima are quick. So an index is written
into the lowest bits of its cost. Costs aren't negative, and such floats sort as their bits do.
"""

import torch
from torch import Tensor

from gsqflow.formats.chunks import tiles

# A table's entries fall into this many classes, by the remainder of their number. The best of each
# class make a shortlist that always has the best entry, and nearly always the next ones.
CLASSES = 16


def class_minima(
    targets: Tensor, weights: Tensor, entries: Tensor, numbered: bool, fused: bool = False
) -> Tensor:
    """Return the `[sets, CLASSES, n]` least squared distances from `[sets, size, n]` targets.

    `weights` is `[sets, size]`. If `numbered`, a distance's lowest bits hold its entry's number.
    """
    if fused:
        from gsqflow.formats import kernels  # late, since Triton may be absent

        return kernels.class_minima(targets, weights, entries, numbered, CLASSES)
    (sets, _, n), count = targets.shape, len(entries)
    # With two more columns on each side, one product gives whole distances.
    columns = entries.T.contiguous()
    lengths = (weights @ columns.square()).unsqueeze(1)
    left = torch.cat(
        [-2 * weights.unsqueeze(-1) * columns, lengths, torch.ones_like(lengths)], 1
    ).mT
    lengths = (targets.square() * weights.unsqueeze(-1)).sum(1, keepdim=True)
    right = torch.cat([targets, torch.ones_like(lengths), lengths], 1)
    minima = torch.empty(sets, CLASSES, n, dtype=torch.int32, device=targets.device)
    for some, part in tiles(sets, n, targets.device, count // 2):
        bits = (left[some] @ right[some, :, part]).view(torch.int32)
        if numbered:
            _write_indices(bits, 1)
        minima[some, :, part] = bits.unflatten(1, (-1, CLASSES)).amin(1)
    return minima.view(torch.float32)


def least(costs: Tensor, count: int, dim: int) -> Tensor:
    """Return the indices of the `count` least costs along `dim`, the least first."""
    if count == 1 and costs.is_cuda:  # in one launch
        return costs.argmin(dim, keepdim=True)
    bits, indices = costs.view(torch.int32).clone(), []
    mask = _write_indices(bits, dim)
    for _ in range(count):
        indices.append((bits.amin(dim, keepdim=True) & mask).long())
        bits.scatter_(dim, indices[-1], torch.iinfo(torch.int32).max)
    return torch.cat(indices, dim)


def _write_indices(bits: Tensor, dim: int) -> int:
    """Write each cost's index into its lowest bits, and return their mask."""
    count = bits.shape[dim]
    mask = (1 << (count - 1).bit_length()) - 1
    indices = torch.arange(count, dtype=torch.int32, device=bits.device)
    bits.bitwise_and_(~mask).bitwise_or_(indices.view(-1, *[1] * (bits.ndim - dim - 1)))
    return mask
