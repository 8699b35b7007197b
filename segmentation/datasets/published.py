"""The classes of the public data sets, and how to tell their masks."""

import re
from collections.abc import Iterable, Mapping

from segmentation.images.labels import VOID, Labels

# Name, label id and colour, in the order of the train ids.
_CITYSCAPES = (
    ("road", 7, 0x804080),
    ("sidewalk", 8, 0xF423E8),
    ("building", 11, 0x464646),
    ("wall", 12, 0x66669C),
    ("fence", 13, 0xBE9999),
    ("pole", 17, 0x999999),
    ("traffic light", 19, 0xFAAA1E),
    ("traffic sign", 20, 0xDCDC00),
    ("vegetation", 21, 0x6B8E23),
    ("terrain", 22, 0x98FB98),
    ("sky", 23, 0x4682B4),
    ("person", 24, 0xDC143C),
    ("rider", 25, 0xFF0000),
    ("car", 26, 0x00008E),
    ("truck", 27, 0x000046),
    ("bus", 28, 0x003C64),
    ("train", 31, 0x005064),
    ("motorcycle", 32, 0x0000E6),
    ("bicycle", 33, 0x770B20),
)
_CITY_NAMES, LABEL_IDS, _CITY_PALETTE = zip(*_CITYSCAPES, strict=True)
_LICENCE_PLATE = (-1, 0xFF, 0xFFFF)  # Its id is -1, which an unsigned file wraps.

_CAMVID = "sky, building, pole, road, pavement, tree, sign, fence, car, pedestrian, bicyclist"
_CAMVID_PALETTE = (
    0x808080,
    0x800000,
    0xC0C080,
    0x804080,
    0x3C28DE,
    0x808000,
    0xC08080,
    0x404080,
    0x400080,
    0x404000,
    0x0080C0,
)
_VOC = """background, aeroplane, bicycle, bird, boat, bottle, bus, car, cat, chair, cow, diningtable, dog,
horse, motorbike, person, pottedplant, sheep, sofa, train, tvmonitor"""
_ADE20K = """wall, building, sky, floor, tree, ceiling, road, bed, windowpane, grass, cabinet, sidewalk,
person, earth, door, table, mountain, plant, curtain, chair, car, water, painting, sofa, shelf, house, sea,
mirror, rug, field, armchair, seat, fence, desk, rock, wardrobe, lamp, bathtub, railing, cushion, base, box,
column, signboard, chest of drawers, counter, sand, sink, skyscraper, fireplace, refrigerator, grandstand,
path, stairs, runway, case, pool table, pillow, screen door, stairway, river, bridge, bookcase, blind,
coffee table, toilet, flower, book, hill, bench, countertop, stove, palm, kitchen island, computer,
swivel chair, boat, bar, arcade machine, hovel, bus, towel, light, truck, tower, chandelier, awning,
streetlight, booth, television receiver, airplane, dirt track, apparel, pole, land, bannister, escalator,
ottoman, bottle, buffet, poster, stage, van, ship, fountain, conveyer belt, canopy, washer, plaything,
swimming pool, stool, barrel, basket, waterfall, tent, bag, minibike, cradle, oven, ball, food, step, tank,
trade name, microwave, pot, animal, bicycle, lake, dishwasher, screen, blanket, sculpture, hood, sconce,
vase, traffic light, tray, ashcan, fan, pier, crt screen, plate, monitor, bulletin board, shower, radiator,
glass, clock, flag"""


def _labels(names: str, first: int, void: tuple[int, ...], palette: tuple[int, ...] = ()) -> Labels:
    """Classes that masks number in order from `first`."""
    classes = tuple(re.split(r",\s+", names))
    table = {first + number: number for number in range(len(classes))} | dict.fromkeys(void, VOID)
    return Labels(classes, table=table, palette=palette)


PUBLISHED = {
    "cityscapes": Labels(
        _CITY_NAMES,
        table=dict.fromkeys((*range(34), *_LICENCE_PLATE), VOID) | {v: n for n, v in enumerate(LABEL_IDS)},
        palette=_CITY_PALETTE,
    ),
    "cityscapes_train_ids": _labels(", ".join(_CITY_NAMES), 0, _LICENCE_PLATE, _CITY_PALETTE),
    "camvid": _labels(_CAMVID, 0, (11, 255), _CAMVID_PALETTE),
    "voc": _labels(_VOC, 0, (255,)),
    "ade20k": _labels(_ADE20K, 1, (0, 255)),
}

# The names of a data set's own masks settle which it is.
OWN_NAMES = {
    "cityscapes": re.compile(r"_gt(Fine|Coarse)_labelIds\.\w+$"),
    "cityscapes_train_ids": re.compile(r"_gt(Fine|Coarse)_labelTrainIds\.\w+$"),
    "camvid": re.compile(r"/(0001TP|0006R0|0016E5|Seq05VD)_[^/]+$"),
    "voc": re.compile(r"/20(0[7-9]|1[0-2])_\d{6}\.png$|/VOC20\d\d/SegmentationClass(Aug)?/\d+\.png$"),
    "ade20k": re.compile(r"/ADE_(train|val)_\d+\.png$"),
}
# Its folders only suggest it, because people lay out their own classes in the same way.
OWN_FOLDERS = {
    "cityscapes": re.compile(r"/gt(Fine|Coarse)/"),
    "camvid": re.compile(r"/(train|val|test)annot/"),
    "voc": re.compile(r"/SegmentationClass(Aug)?/"),
    "ade20k": re.compile(r"/annotations/(training|validation)/"),
}


def has_most_classes(public: str, names: Iterable[str]) -> bool:
    """Whether `names` take in most of the classes of a public set, however they are spelt."""

    def spellings(some: Iterable[str]) -> set[str]:
        return {re.sub(r"[\W_]", "", name.lower()) for name in some}

    own = spellings(PUBLISHED[public].names)
    return len(own & spellings(names)) >= 0.7 * len(own)


def look_like_label_ids(pixels: Mapping[int, int]) -> bool:
    """Whether these pixel counts, by mask value, are plainly of Cityscapes label ids."""
    ids = set(pixels) - set(_LICENCE_PLATE)
    return ids <= set(range(34)) and max(ids, default=0) > 18 and _labelled_share(pixels) > 2 / 3


def look_like_train_ids(pixels: Mapping[int, int]) -> bool:
    """Whether they are of train ids. Read as label ids, most would be void, the road and buildings first."""
    ids = set(pixels) - set(_LICENCE_PLATE)
    return ids <= set(range(19)) and _labelled_share(pixels) < 1 / 2


def _labelled_share(pixels: Mapping[int, int]) -> float:
    return sum(pixels.get(value, 0) for value in LABEL_IDS) / max(sum(pixels.values()), 1)
