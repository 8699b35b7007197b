"""DINOv2 (Oquab et al., 2023): a vision transformer, for images of any size."""

import math
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from common.layers import Dense, LayerNorm, random_kernel
from common.layers.mode import Mode
from common.layers.transformer import TransformerLayer
from common.ops.resize import resize

_TAPS = 4  # Layers whose features the head gets.


class Layer(TransformerLayer):
    """A pre-norm transformer layer with LayerScale: each branch's channels have a learned gain."""

    def __init__(self, width: int, heads: int, hidden: int, epsilon: float, *, rngs: nnx.Rngs) -> None:
        super().__init__(width, heads, hidden, norm_first=True, epsilon=epsilon, dropout=0.0, rngs=rngs)
        self.scale = nnx.Param(jnp.ones((2, width)))

    def scaled(self, branch: str, y: jax.Array) -> jax.Array:
        return y * self.scale[int(branch == "mlp")].astype(y.dtype)


class Embedding(nnx.Module):
    """Patch and position embeddings, after a class token."""

    def __init__(self, width: int, patch: int, grid: int, bands: int = 3, *, rngs: nnx.Rngs) -> None:
        self.patch = patch
        self.grid = grid
        self.project = Dense(patch * patch * bands, width, rngs=rngs)
        self.summary = random_kernel(rngs, (width,), 4e-4)  # The class token.
        self.positions = random_kernel(rngs, (1 + grid * grid, width), 4e-4)

    def __call__(self, x: jax.Array) -> jax.Array:
        """(rows, 1 + patches, width), from sides that are whole patches."""
        rows = x.shape[0]
        down = x.shape[1] // self.patch
        across = x.shape[2] // self.patch
        patches = x.reshape(rows, down, self.patch, across, -1).swapaxes(2, 3).reshape(rows, down * across, -1)
        learned = self.positions[1:].reshape(self.grid, self.grid, -1)
        matrices = _bicubic(self.grid, down), _bicubic(self.grid, across)
        positions = jnp.einsum("yi,xj,ijc->yxc", *matrices, learned, precision="highest").reshape(down * across, -1)
        summary = jnp.broadcast_to(self.summary[...] + self.positions[0], (rows, 1, positions.shape[-1]))
        return jnp.concatenate([summary, self.project(patches) + positions], 1).astype(x.dtype)


class Dinov2(nnx.Module):
    """Every patch attends to every other, so it asks for `inside`, to leave the padding out."""

    global_view = True
    layer_order = "embedding", "layers"

    def __init__(
        self,
        output_stride: int,
        *,
        zoom: float = 1.0,
        keep_patches: bool = False,
        width: int = 384,
        layers: int = 12,
        heads: int = 6,
        hidden: int = 1536,
        patch: int = 14,
        grid: int = 37,
        epsilon: float = 1e-6,
        bands: int = 3,
        rngs: nnx.Rngs,
    ) -> None:
        self.output_stride = output_stride
        self.zoom = zoom
        self.keep_patches = keep_patches
        self.embedding = Embedding(width, patch, grid, bands, rngs=rngs)
        self.norm = LayerNorm(width, epsilon)
        self.layers = nnx.List([Layer(width, heads, hidden, epsilon, rngs=rngs) for _ in range(layers)])
        self.taps = tuple(sorted({math.ceil(layers * tap / _TAPS) for tap in range(1, _TAPS + 1)}))
        self.channels = (width,) * len(self.taps)

    def __call__(self, x: jax.Array, mode: Mode, inside: jax.Array | None = None) -> list[jax.Array]:
        """`features`, of the image padded to the output stride and resized to the nearest whole patches.

        They are resized in turn to that stride, unless `keep_patches` is set.
        """
        stride = self.output_stride
        patch = self.embedding.patch
        margins = [(0, 0), *((0, -side % stride) for side in x.shape[1:3])]
        x = jnp.pad(x, [*margins, (0, 0)])
        grid = [_patches(side, self.zoom / patch) for side in x.shape[1:3]]
        mask = None
        if inside is not None:
            corners = [jnp.arange(n) * side // n for n, side in zip(grid, x.shape[1:3], strict=True)]
            mask = jnp.pad(inside, margins).take(corners[0], 1, mode="clip").take(corners[1], 2, mode="clip")
        features = self.features(resize(x, tuple(n * patch for n in grid)), mode, mask)
        if self.keep_patches:
            return features
        return [resize(one, tuple(side // stride for side in x.shape[1:3])) for one in features]

    def features(self, x: jax.Array, mode: Mode, mask: jax.Array | None = None) -> list[jax.Array]:
        """(rows, patches down, patches across, width) from each tap, normalised. `mask` marks the real patches."""
        patch = self.embedding.patch
        down = x.shape[1] // patch
        across = x.shape[2] // patch
        tokens = self.embedding(x[:, : down * patch, : across * patch])
        if mask is not None:  # The class token comes first.
            mask = jnp.pad(mask.reshape(x.shape[0], -1), [(0, 0), (1, 0)], constant_values=True)
        features = []
        for number, layer in enumerate(self.layers, 1):
            tokens = mode.run(layer, tokens, mask)
            if number in self.taps:
                features.append(self.norm(tokens[:, 1:]).reshape(x.shape[0], down, across, -1))
        return features


def _patches(side: int, per_pixel: float) -> int:
    """`max(round(side * per_pixel), 1)` in whole numbers, so that `side` may be a symbol for ONNX."""
    top, bottom = Fraction(per_pixel).limit_denominator(10_000).as_integer_ratio()
    is_odd = side * top // bottom % 2  # A half is rounded to the even neighbour.
    return jax.core.max_dim((2 * side * top + bottom - 1 + is_odd) // (2 * bottom), 1)


def _bicubic(before: int, after: int) -> jax.Array:
    """(after, before): PyTorch's interpolation, whose cubic is sharper than JAX's, and repeats the edges."""
    centres = (jnp.arange(after) + 0.5) * before / after - 0.5
    taps = jnp.floor(centres).astype(int)[:, None] + np.arange(-1, 3)
    t = abs(taps - centres[:, None])
    a = -0.75  # Of Keys' cubic kernel.
    weights = jnp.where(t <= 1, ((a + 2) * t - (a + 3)) * t**2 + 1, a * (((t - 5) * t + 8) * t - 4))
    return (weights[..., None] * jax.nn.one_hot(taps.clip(0, before - 1), before)).sum(1)
