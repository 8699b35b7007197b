"""How a model reads images: which bands, at what depth, and the statistics by which it normalises them.

8-bit grey and colour pictures are read as uint8 RGB. Any other images are read as float32, in their files' own units.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from common.io.console import count
from common.io.errors import BadFile, Refusal
from segmentation.images.files import as_photo, as_rgb, from_array, read_photo, read_raster
from segmentation.images.rasters import Raster, over_limit

DEPTHS = ("8 bits", "16 bits", "32 bits", "64 bits", "floats")
VAST = 1e30  # GIS tools mark no data by the largest float, often with no tag.

_PICTURE_DEPTHS = ("8 bits", "16 bits")
_VALUES_AT_ONCE = 2**20
_SHOWN_DEVIATIONS = 2.5  # From the mean to black or white, in a preview.


class Form(NamedTuple):
    """What the images of one data set have in common."""

    bands: int
    depth: str  # One of DEPTHS.

    @classmethod
    def of(cls, pixels: np.ndarray) -> Self:
        return cls(pixels.shape[2], "floats" if pixels.dtype.kind == "f" else f"{8 * pixels.itemsize} bits")

    @property
    def is_ordinary(self) -> bool:
        """Whether it is 8-bit grey or colour."""
        return self.bands in (1, 3) and self.depth == "8 bits"

    @property
    def is_picture(self) -> bool:
        """Whether it is grey or colour, of 8 or 16 bits."""
        return self.bands in (1, 3) and self.depth in _PICTURE_DEPTHS

    def __str__(self) -> str:
        return f"{count(self.bands, 'band')} of {self.depth}"


class Scene(NamedTuple):
    pixels: np.ndarray  # (H, W, bands).
    missing: np.ndarray | None  # (H, W), True where there is no data. None if there is data everywhere.
    form: Form  # Of the file, before any bands were picked.


class Moments(NamedTuple):
    """Each band's mean and variance, over some pixels."""

    pixels: int
    mean: np.ndarray
    variance: np.ndarray

    @classmethod
    def of(cls, scene: Scene) -> Self:
        """Over the pixels that have data. It widens only a few rows at a time to float64."""
        step = max(_VALUES_AT_ONCE // scene.pixels[0].size, 1)
        bands = scene.pixels.shape[2]
        parts = [cls(0, np.zeros(bands), np.zeros(bands))]
        for start in range(0, len(scene.pixels), step):
            rows = slice(start, start + step)
            values = scene.pixels[rows] if scene.missing is None else scene.pixels[rows][~scene.missing[rows]]
            by_band = values.reshape(-1, bands).T.astype(np.float64, order="C")
            if by_band.size:
                parts.append(cls(by_band.shape[1], by_band.mean(1), by_band.var(1)))
        return cls.pooled(parts)

    @classmethod
    def pooled(cls, parts: Sequence[Self]) -> Self:
        pixels, means, variances = map(np.array, zip(*parts, strict=True))
        shares = pixels / max(pixels.sum(), 1)
        mean = shares @ means
        return cls(int(pixels.sum()), mean, shares @ (variances + (means - mean) ** 2))


@dataclasses.dataclass(frozen=True)
class Bands:
    # From `config.data`.
    picked: tuple[int, ...] = ()  # Counted from 1. With none, every band but alpha.
    no_data: tuple[float, ...] = ()  # Values that stand for no data, besides that which a file names.
    as_viewed: bool = False  # Every image is read as `read_image` does, whatever that loses.
    # From the training images, unless they are read as RGB.
    form: Form | None = None
    mean: tuple[float, ...] = ()  # Of each picked band, in the files' units.
    std: tuple[float, ...] = ()

    @classmethod
    def from_settings(cls, data: Any) -> Self:
        """From `config.data`, before the images are measured."""
        if data.rgb and (data.bands or data.no_data):
            raise Refusal("config.data.rgb reads images as a viewer does, with no bands or no_data. Set only one.")
        return cls(tuple(data.bands), tuple(data.no_data), bool(data.rgb))

    @classmethod
    def from_stored(cls, data: Any, assets: Mapping[str, Any]) -> Self:
        """Those of a trained model, from its `config.data` and its assets."""
        bands = cls.from_settings(data)
        stored = assets.get("bands")
        if not stored:
            return bands
        form = Form(stored["count"], stored["depth"])
        return cls(tuple(stored["picked"]), bands.no_data, False, form, tuple(stored["mean"]), tuple(stored["std"]))

    def assets(self) -> dict[str, Any]:
        """What to store with a model. One that reads RGB needs nothing."""
        if not self.form:
            return {}
        files = {"count": self.form.bands, "depth": self.form.depth, "picked": list(self.picked)}
        return {"bands": files | {"mean": list(self.mean), "std": list(self.std)}}

    @property
    def inputs(self) -> int:
        """How many bands the network gets."""
        return len(self.mean) or 3

    def measured(self, form: Form, moments: Moments) -> Self:
        std = np.sqrt(moments.variance)
        is_constant = std <= 1e-7 * abs(moments.mean) + 1 / VAST  # As far as float32 can tell.
        std[is_constant] = np.maximum(abs(moments.mean[is_constant]), 1)
        return dataclasses.replace(self, form=form, mean=tuple(moments.mean.tolist()), std=tuple(std.tolist()))

    def picking(self, picked: Sequence[int]) -> Self:
        """For files that have the model's bands among others, or in another order."""
        if len(picked) != self.inputs or min(picked) < 1:
            raise Refusal(f"the model reads {count(self.inputs, 'band')}. Give --bands as many, counted from 1.")
        any_count = self.form._replace(bands=0) if self.form else None
        return dataclasses.replace(self, picked=tuple(picked), as_viewed=False, form=any_count)

    def read(self, path: str) -> Scene:
        """The image as the model takes it. Raises BadFile."""
        if self.as_viewed:
            return Scene(read_photo(path).pixels, None, Form(3, "8 bits"))
        return self.from_raster(path, read_raster(path))

    def from_raster(self, path: str, raster: Raster) -> Scene:
        """`read` for pixels that are already decoded, such as one window of the file."""
        if self.as_viewed:
            return Scene(as_photo(path, raster).pixels, self.select(path, raster).missing, Form(3, "8 bits"))
        scene = self.select(path, raster)
        reason = self.misfit(scene.form)
        if reason:
            raise BadFile(path, "other bands", reason)
        return self._converted(path, scene)

    def from_array(self, image: np.ndarray) -> Scene:
        """`read` for a caller's array. Unless the model reads RGB, it has the files' bands and units."""
        if not (self.form or self.picked):
            return Scene(from_array(image), None, Form(3, "8 bits"))
        array = np.asarray(image)
        found = f"the image is {array.dtype} of shape {array.shape}"
        if array.ndim not in (2, 3) or not array.size or array.dtype.kind not in "uif":
            raise Refusal(f"{found}. Give (height, width, bands) numbers.")
        pixels = np.atleast_3d(array)
        height, width, bands = pixels.shape
        form = self.form or Form(0, "8 bits")
        lost_depth = array.dtype == np.uint8 and form.depth != "8 bits"
        if form.bands not in (0, bands) or bands < max(self.picked, default=0) or lost_depth:
            raise Refusal(f"{found}. Give (height, width, bands) as in the files that the model reads: {self}.")
        if over_limit(width, height, bands):
            raise Refusal(f"an image of {over_limit(width, height, bands)}")
        scene = self.select("the image", Raster(pixels))
        return self._converted("the image", scene) if self.form else scene._replace(pixels=from_array(scene.pixels))

    def select(self, path: str, raster: Raster) -> Scene:
        """The picked bands, still in the file's own type, and where they have no data."""
        highest = max(self.picked, default=0)
        takes_alpha = highest > raster.opaque.shape[2]
        pixels = raster.pixels if takes_alpha else raster.opaque
        form = Form.of(pixels)
        if highest > form.bands:
            raise BadFile(path, "other bands", f"it has {form}, and --bands asks for band {highest}.")
        if self.picked:
            pixels = pixels[..., [band - 1 for band in self.picked]]
        missing = np.zeros(pixels.shape[:2], bool)
        if raster.valid is not None and not takes_alpha:  # Once picked, alpha is a measurement.
            missing = ~raster.valid
        if pixels.dtype.kind == "f":
            with np.errstate(over="ignore"):  # A half float has nothing so large.
                missing |= ~((pixels > -VAST) & (pixels < VAST)).all(-1)
        for value in self.no_data if raster.no_data is None else (*self.no_data, raster.no_data):
            with np.errstate(over="ignore"):
                marked = pixels == value
            missing |= marked.all(-1) if self.needs_every_band(value) else marked.any(-1)
        return Scene(pixels, missing if missing.any() else None, form)

    @staticmethod
    def needs_every_band(no_data: float) -> bool:
        """Whether a pixel has no data only if all its bands have this value. One band may well be 0, or saturated."""
        return no_data in (0, 255)

    def misfit(self, form: Form, *, training: bool = False) -> str:
        """Why the model can't take an image of this form, or "" if it can."""
        own = self.form or Form(3, "8 bits")
        if self.form:
            depth_fits = form.depth == own.depth
            bands_fit = own.bands in (0, form.bands)
        else:
            depth_fits = form.depth in _PICTURE_DEPTHS
            bands_fit = bool(self.picked) or form.bands in (1, 3)
        if depth_fits and bands_fit:
            return ""
        could_be_rgb = all(one.bands <= 4 and one.depth in _PICTURE_DEPTHS for one in (own, form))
        fix = "Convert it, or leave it out."
        if training and could_be_rgb and not (self.picked or self.no_data):
            fix = "Convert it, or train on every image as 8-bit RGB: --config.data.rgb=true."
        elif not training and depth_fits and form.bands >= self.inputs:
            fix = "Pick the model's with --bands, or leave it out."
        return f"it has {form}, where the training images have {self}. {fix}"

    def preview(self, pixels: np.ndarray) -> np.ndarray:
        """(H, W, 3) uint8 to look at: the first three bands that the model takes, or else the first as grey."""
        if not self.form:
            return pixels
        channels = []
        for band in (0, 1, 2) if self.inputs > 2 else (0, 0, 0):
            deviations = (pixels[..., band] - self.mean[band]) / self.std[band]
            channels.append((128 + 128 / _SHOWN_DEVIATIONS * deviations).clip(0, 255).astype(np.uint8))
        return np.dstack(channels)

    def __str__(self) -> str:
        if not self.form:
            return "8-bit grey or RGB"
        return str(self.form._replace(bands=self.form.bands or self.inputs))

    def _converted(self, path: str, scene: Scene) -> Scene:
        """Pixels with no data get the mean, which is what a padded pixel has."""
        if not self.form:
            return scene._replace(pixels=as_rgb(path, scene.pixels))
        with np.errstate(over="ignore"):
            pixels = scene.pixels.astype(np.float32, order="C")
        if scene.missing is not None:
            pixels[scene.missing] = self.mean
        return scene._replace(pixels=pixels)


RGB = Bands()
AS_VIEWED = Bands(as_viewed=True)
