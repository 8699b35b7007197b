"""From a folder as people have it to checked image and mask pairs."""

from segmentation.datasets.sample import Sample

__all__ = ["Sample"]
