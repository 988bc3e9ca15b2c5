"""A small vision transformer, and pictures of shapes to train it on."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from parlab._checks import check_whole
from parlab._threads import few_threads
from parlab.models._amount import check_amount
from parlab.models.attention import Attention
from parlab.models.decoder import MLP, Block, CrossEntropy

__all__ = ["SHAPES", "ViT", "image_batches"]

SHAPES = ("disc", "ring", "cross", "bar")


class Patches(nn.Module):
    """Images (batch, channel, y, x) to one token for each square patch, with its position added."""

    def __init__(self, size: int, patch: int, channels: int, width: int) -> None:
        super().__init__()
        self.patch = patch
        self.project = nn.Linear(channels * patch**2, width)
        self.positions = nn.Parameter(torch.empty((size // patch) ** 2, width))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.positions, std=0.02)

    def forward(self, images: Tensor) -> Tensor:
        patches = F.unfold(images, self.patch, stride=self.patch).transpose(1, 2)
        return self.project(patches) + self.positions


class Classifier(nn.Module):
    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(width, 1e-5)
        self.scores = nn.Linear(width, classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.scores(self.norm(x).mean(1))


class ViT(nn.Module):
    """Images (batch, channels, size, size) to scores (batch, classes): the decoder's blocks, with no mask."""

    def __init__(
        self,
        size: int = 16,
        patch: int = 4,
        channels: int = 1,
        classes: int = len(SHAPES),
        width: int = 64,
        layers: int = 4,
        heads: int = 4,
        ffn: int | None = None,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        if patch < 1 or size % patch:
            raise ValueError(f"patch={patch} must divide size={size}.")
        check_whole(layers=layers)

        def block() -> Block:
            attention = Attention(width, heads, bias=True, dropout=dropout, causal=False)
            return Block(width, attention, MLP(width, ffn or 4 * width, bias=True), dropout)

        self.embed = Patches(size, patch, channels, width)
        blocks = [block() for _ in range(layers)]
        self.blocks = nn.ModuleList(blocks)
        self.classifier = Classifier(width, classes)
        self.loss = CrossEntropy()
        self.tp_plan = dict(blocks[0].tp_plan)

    def forward(self, images: Tensor) -> Tensor:
        x = self.embed(images)
        for block in self.blocks:
            x = block(x)
        return self.classifier(x)

    def as_sequential(self) -> nn.Sequential:
        return nn.Sequential(self.embed, *self.blocks, self.classifier)


@few_threads()
def image_batches(steps: int, batch: int = 16, size: int = 16, seed: int = 0) -> list[tuple[Tensor, Tensor]]:
    """`steps` pairs of noisy images [batch, 1, size, size], each of one shape, and indices into `SHAPES`."""
    check_whole(size=size)
    check_amount(steps, batch, height=size, width=size)
    generator = torch.Generator().manual_seed(seed)
    with torch.device("cpu"):
        labels = torch.randint(len(SHAPES), (steps * batch,), generator=generator)
        left, top, zoom = torch.rand(3, steps * batch, 1, 1, generator=generator)
        axis = torch.linspace(-1, 1, size)
        x = ((axis[None, :] - 0.4 * (left - 0.5)) / (0.55 + 0.25 * zoom)).abs()
        y = ((axis[:, None] - 0.4 * (top - 0.5)) / (0.55 + 0.25 * zoom)).abs()
        radius = torch.hypot(x, y)
        cross = (torch.maximum(x, y) < 1) & (torch.minimum(x, y) < 0.25)
        shapes = torch.stack([radius < 1, (radius < 1) & (radius > 0.65), cross, (x < 1) & (y < 0.3)], dim=1)
        images = shapes[torch.arange(len(labels)), labels][:, None].float()
        images += 0.1 * torch.randn(images.shape, generator=generator)
    return list(zip(images.split(batch), labels.split(batch), strict=True))
