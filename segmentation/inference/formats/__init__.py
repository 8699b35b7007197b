"""The formats in which `segmentation.predict` writes its results."""

from segmentation.inference.formats.maps import GeoJson, GeoTiff
from segmentation.inference.formats.polygons import Coco, LabelMe
from segmentation.inference.formats.writer import ClassPngs, Png, Writer

FORMATS: dict[str, type[Writer]] = {
    "png": Png,
    "geotiff": GeoTiff,
    "geojson": GeoJson,
    "coco": Coco,
    "labelme": LabelMe,
}
MULTI_LABEL_FORMATS = FORMATS | {"png": ClassPngs}  # For a model whose classes overlap.
