"""CycleGAN's replay buffer of generated images, with no host-side state."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..runtime.distributed import all_gather_rows, get_rank_slice

HASH_MASK = 2**31 - 1  # Products of two such values fit in int64.


class ImagePool(nn.Module):
    """Holds `capacity` images of `shape`. Every worker holds the same ones."""

    images: Tensor

    def __init__(self, capacity: int, shape: Sequence[int], seed: int) -> None:
        super().__init__()
        self.seed = seed & HASH_MASK
        self.register_buffer("images", torch.zeros(capacity, *shape))

    def forward(self, fakes: Tensor, step: Tensor) -> Tensor:
        """Store `fakes` until the pool is full. Then swap each for an older one with probability 0.5."""
        capacity = len(self.images)
        if not capacity:
            return fakes.float()
        batch = all_gather_rows(fakes.float())
        candidates = batch[:capacity]
        rows = torch.arange(len(candidates), device=batch.device)
        seen_count = step.long() * len(batch)
        random_values = _hash_integers(_hash_integers(seen_count + rows) ^ self.seed)
        # Consecutive slots never collide, so one indexed write is deterministic.
        slots = (torch.where(seen_count < capacity, seen_count, random_values[:1] // 2) + rows) % capacity
        is_filling = (seen_count + rows < capacity).view(-1, *[1] * (batch.dim() - 1))
        is_swapped = ~is_filling & (random_values % 2 == 0).view_as(is_filling)
        old_images = self.images[slots]
        self.images[slots] = torch.where(is_filling | is_swapped, candidates, old_images)
        output = torch.cat([torch.where(is_swapped, old_images, candidates), batch[capacity:]])
        return output[get_rank_slice(len(batch))]


def _hash_integers(values: Tensor) -> Tensor:
    """Return a pseudo-random 31-bit integer for each of `values`, by xorshift and multiplication."""
    for _ in range(2):
        values = (((values >> 16) ^ values) & HASH_MASK) * 0x45D9F3B & HASH_MASK
    return (values >> 16) ^ values
