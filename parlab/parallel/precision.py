"""Sending weights in 8 bits.

fp8 (e4m3) has 3 bits of mantissa and reaches 448, so each shard is first scaled to fill that range, and
its scale is sent in front of it. Only the gather is in fp8: the weights are widened again to compute.
"""

from __future__ import annotations

import torch
from torch import Tensor

from parlab.parallel._support.data.sharded_weight import ShardedWeight

FP8 = torch.float8_e4m3fn
SCALE_BYTES = 4


def to_fp8(shard: Tensor) -> Tensor:
    """A flat shard as bytes: its scale, then one byte per element."""
    shard = shard.float()
    scale = shard.abs().amax(0, keepdim=True).clamp(min=1e-12) / torch.finfo(FP8).max
    return torch.cat([scale.view(torch.uint8), (shard / scale).to(FP8).view(torch.uint8)])


def from_fp8(rows: Tensor) -> Tensor:
    """Undo `to_fp8` on each row."""
    scales = rows[:, :SCALE_BYTES].flatten().clone().view(torch.float32)
    return rows[:, SCALE_BYTES:].view(FP8).float() * scales[:, None]


class Exact:
    """How a bucket's weights are sent: as they are."""

    def __init__(self, weights: list[ShardedWeight]) -> None:
        self._shards = [weight.padded_shard for weight in weights]
        self._whole = [weight.padded_whole for weight in weights]
        self._sizes = [len(shard) for shard in self._shards]

    def encode_shards(self) -> list[Tensor]:
        return self._shards

    def decode_into_whole(self, rows: Tensor) -> None:
        torch.split_with_sizes_copy(rows, self._sizes, dim=1, out=self._whole)


class Fp8:
    """Or as bytes, with the matrices in fp8. Biases and norm gains are small and sensitive, and stay exact."""

    def __init__(self, weights: list[ShardedWeight]) -> None:
        self._weights = weights
        self._sizes: list[int] = []

    def encode_shards(self) -> list[Tensor]:
        parts = [
            to_fp8(weight.padded_shard) if weight.shard.dim() > 1 else weight.padded_shard.view(torch.uint8)
            for weight in self._weights
        ]
        self._sizes = [len(part) for part in parts]
        return parts

    def decode_into_whole(self, rows: Tensor) -> None:
        for weight, part in zip(self._weights, rows.split(self._sizes, dim=1), strict=True):
            if weight.shard.dim() > 1:
                weight.padded_whole.copy_(from_fp8(part))
            else:
                weight.padded_whole.view(torch.uint8).copy_(part)
