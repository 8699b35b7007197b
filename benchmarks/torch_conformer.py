"""The Conformer of `configs/conformer.py` in plain PyTorch, with its fused attention."""

import torch
import torch.nn.functional as F
from ml_collections import ConfigDict
from torch import Tensor, nn


class Attention(nn.Module):
    """With rotary positions."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.project = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.heads = heads

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.project(self.norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        frames, size = query.shape[2:]
        rates = 1e4 ** -(torch.arange(0, size, 2, device=x.device) / size)
        angles = torch.arange(frames, device=x.device)[:, None] * rates
        cos = angles.cos().to(query.dtype)
        sin = angles.sin().to(query.dtype)

        def rotated(x: Tensor) -> Tensor:
            first, second = x.chunk(2, -1)
            return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

        mixed = F.scaled_dot_product_attention(rotated(query), rotated(key), value)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Convolution(nn.Module):
    def __init__(self, width: int, size: int) -> None:
        super().__init__()
        self.gated = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GLU())
        depthwise = nn.Conv2d(width, width, (size, 1), padding=(size // 2, 0), groups=width, bias=False)
        self.depthwise = nn.Sequential(depthwise, nn.BatchNorm2d(width), nn.SiLU())
        self.project = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        image = self.gated(x)[:, :, None].permute(0, 3, 1, 2)  # Channels last, with no copy.
        return self.project(self.depthwise(image)[..., 0].transpose(1, 2))


class Block(nn.Module):
    def __init__(self, sizes: ConfigDict) -> None:
        super().__init__()
        self.before = _feed_forward(sizes.width, sizes.hidden)
        self.attention = Attention(sizes.width, sizes.heads)
        self.convolution = Convolution(sizes.width, sizes.kernel_size)
        self.after = _feed_forward(sizes.width, sizes.hidden)
        self.norm = nn.LayerNorm(sizes.width)
        self.dropout = nn.Dropout(sizes.dropout)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.dropout(self.before(x)) / 2
        x = x + self.dropout(self.attention(x))
        x = x + self.dropout(self.convolution(x))
        x = x + self.dropout(self.after(x)) / 2
        return self.norm(x)


class Conformer(nn.Module):
    def __init__(self, sizes: ConfigDict, bins: int, symbols: int) -> None:
        super().__init__()
        channels = sizes.conv_channels
        self.subsample = nn.Sequential(
            nn.Conv2d(1, channels, 3, 2, 1), nn.ReLU(), nn.Conv2d(channels, channels, 3, 2, 1), nn.ReLU()
        )
        self.project = nn.Sequential(nn.Linear(channels * bins // 4, sizes.width), nn.LayerNorm(sizes.width))
        self.lower = nn.Sequential(*[Block(sizes) for _ in range(sizes.layers // 2)])
        self.upper = nn.Sequential(*[Block(sizes) for _ in range(sizes.layers - sizes.layers // 2)])
        self.out = nn.Linear(sizes.width, symbols)

    def forward(self, x: Tensor) -> Tensor:
        """(batch, 1, frames, bins) -> the logits of the middle and the last layer: (2, frames / 4, batch, symbols)."""
        middle = self.lower(self.project(self.subsample(x).permute(0, 2, 3, 1).flatten(2)))
        return self.out(torch.stack([middle, self.upper(middle)])).transpose(1, 2)


def _feed_forward(width: int, hidden: int) -> nn.Sequential:
    return nn.Sequential(nn.LayerNorm(width), nn.Linear(width, hidden), nn.SiLU(), nn.Linear(hidden, width))
