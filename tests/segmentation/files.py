"""Writes the small data sets that the tests of reading use."""

import json
import shlex

import numpy as np
import tifffile
from PIL import Image

from configs import deeplab
from segmentation.data.splits import load_data


def write(path, contents, **options):
    """An array as an image, text as it is, and anything else as JSON."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(contents, np.ndarray) and path.suffix == ".tif":
        tifffile.imwrite(path, contents, **options)
    elif isinstance(contents, np.ndarray):
        Image.fromarray(contents).save(path, **options)
    else:
        path.write_text(contents if isinstance(contents, str) else json.dumps(contents), encoding="utf-8")
    return str(path)


def geotiff(path, bands, no_data=None, **options):
    """(H, W, bands) as GDAL saves it, with no colours named."""
    tags = [] if no_data is None else [(42113, "s", 0, str(no_data), False)]
    options = {"photometric": "minisblack", "planarconfig": "contig", "metadata": None, "extratags": tags} | options
    if bands.shape[2] == 1:
        return write(path, bands[..., 0], **options | {"planarconfig": None})
    return write(path, np.moveaxis(bands, 2, 0) if options["planarconfig"] == "separate" else bands, **options)


def photo(seed, shape=(24, 32)):
    return np.random.default_rng(seed).integers(0, 256, (*shape, 3), dtype=np.uint8)


def stripes(classes, shape=(24, 32)):
    return np.broadcast_to(np.arange(shape[1]) * classes // shape[1], shape).astype(np.uint8)


def settings(folder="", **fields):
    config = deeplab.get_config()
    config.data.update(path=str(folder), **fields)
    return config.data


def load(folder="", **fields):
    return load_data(settings(folder, **fields), hold_out=False)


def masks_of(data):
    assert data.findings.refusals == [] and data.findings.problems == []
    return [data.read(sample)[1] for sample in data.train + data.dev]


def suggested(message):
    """The fields of each pair of globs that a message offers."""
    lines = [shlex.split(line)[:2] for line in message.splitlines() if line.strip().startswith("--images=")]
    return [dict(flag[2:].split("=", 1) for flag in line) for line in lines]
