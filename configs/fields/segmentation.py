"""The segmentation fields."""

from typing import Any

from common.config.declarations import Change, Code, Declarations, Field, Section
from common.config.limits import (
    BELOW_ONE,
    MOST_LAYERS,
    MOST_WIDTH,
    NOT_NEGATIVE,
    POSITIVE,
    SHARE,
    one_of,
    up_to,
    zero_to,
)

MAX_WINDOW = 4096  # Pixels a side. A smaller image is padded to the window.

_WIDTH = up_to(MOST_WIDTH)


def _are_class_weights(weights: Any) -> bool:
    return not weights or (0 <= min(weights) <= max(weights) < 1e6 and any(weights))


def _is_window(sides: Any) -> bool:
    return len(sides) < 3 and all(type(side) is int and 16 <= side <= MAX_WINDOW for side in sides)


def _are_bands(bands: Any) -> bool:
    return len(bands) <= 1024 and all(type(band) is int and band > 0 for band in bands)


def _are_scale_ranges(scales: Any) -> bool:
    return len(scales) >= 2 and scales[0] > 0 and list(scales) == sorted(scales)


FIELDS: Declarations = {
    "load_classifier": Field(True, "Take a pretrained Keel model's classifier too, if its classes are the same."),
    "recompute_scores": Field(
        True,
        "On a GPU, compute attention scores again for the gradient, to save memory. It changes only rounding.",
        before=True,
        change=Change.FREE,
    ),
    "slow.layers": Field(("backbone",), "The layers that --backbone_rate slows.", before=("backbone",)),
    "data.path": Field(
        "", "The data set's folder, whose layout is detected. With none, training runs the demo.", private=True
    ),
    "data.images": Field(
        "",
        "A glob of the images, in place of a layout. They pair with the masks by what the stars match.",
        before="",
        private=True,
    ),
    "data.masks": Field(
        "", "A glob of the masks, or of COCO, LabelMe or YOLO files, for those images.", before="", private=True
    ),
    "data.trust_layout": Field(
        False, "Take the first of several folders of masks, and pass over lists of class names.", before=True
    ),
    "data.bands": Field(
        (),
        "The bands that the model gets, counted from 1, as 4,3,2. By default every band but alpha.",
        (_are_bands, "whole numbers from 1, and at most 1,024 of them"),
        before=(),
        change=Change.MODEL,
    ),
    "data.no_data": Field(
        (),
        "Pixel values that stand for no data, as -9999, besides NaN and those that a TIFF marks.",
        (lambda values: all(type(value) in (int, float) for value in values), "numbers"),
        before=(),
    ),
    "data.rgb": Field(
        False,
        "Read every image as 8-bit RGB: its first three bands, and the high byte of 16 bits.",
        before=True,
        change=Change.MODEL,
    ),
    "data.num_classes": Field(
        0,
        "Labels run from 0 to num_classes - 1. 0 takes it from the label map, or else from the masks.",
        (lambda classes: classes == 0 or classes > 1, "2 or more, counting the background"),
    ),
    "data.multi_label": Field(
        False,
        "Let classes overlap, with a sigmoid for each. The labels are a folder of masks for each class, or shapes.",
        before=False,
        change=Change.MODEL,
    ),
    "data.class_names": Field((), "The classes' names; by default those of the label map, or else their numbers."),
    "data.ignore_index": Field(
        255, "The label of pixels to leave out; by default 255.", (lambda label: abs(label) < 2**31, "a 32-bit integer")
    ),
    "data.label_map": Field("auto", "From mask values to classes. auto follows a class list, or else the layout."),
    "data.dev_fraction": Field(0.1, "The share held out of training when there is no val split.", BELOW_ONE),
    "data.unlabelled": Field("", "A folder of images with no masks, to learn from too.", before="", private=True),
    "data.labelled_images": Field(
        0,
        "Use the masks of only this many training images, and treat the others as unlabelled. 0 uses them all.",
        NOT_NEGATIVE,
        before=0,
    ),
    "resolution": Section("The working resolution, which crops and windows are measured in. Results keep their size."),
    "resolution.scale": Field(
        1.0,
        "The model sees every image at this scale, as 0.25.",
        (lambda scale: 0.01 <= scale <= 4, "from 0.01 to 4"),
        before=1.0,
    ),
    "resolution.max_side": Field(
        0,
        "An image whose longer side is still over this many pixels is shrunk to it. 0 means no limit.",
        (lambda side: side == 0 or side >= 16, "16 or more, or 0"),
        before=0,
    ),
    "augment": Section("Augmentation.", Change.STEPS),
    "augment.crop_size": Field(
        0, "The side of a square training crop. 0 means 256, or less if the images are smaller.", NOT_NEGATIVE
    ),
    "augment.crop_width": Field(0, "If set, crop_size is only the height.", NOT_NEGATIVE, before=0),
    "augment.dominant": Field(
        1.0, "Draw a crop again, up to 10 times, if one class has over this share of it.", SHARE, before=1.0
    ),
    "augment.rare": Field(
        0.0,
        "Rare-class sampling: the share of each batch that is drawn for a class, rarer ones more.",
        SHARE,
        before=0.0,
    ),
    "augment.scales": Field(
        (0.75, 1.5),
        "The range by which an image is resized before the crop, log-uniformly. More numbers bound several ranges, "
        "of which one is picked and drawn from uniformly.",
        (_are_scale_ranges, "(least, most), above 0, or more in rising order"),
    ),
    "augment.flip": Field(True, "Flip left to right, half of the time."),
    "augment.colour": Field(0.25, "Brightness, contrast and saturation each change by up to this share.", BELOW_ONE),
    "augment.transforms": Field(
        (), "Your own transforms of the crop, as `[use(function)]`.", before=(), code=Code.TRAINING
    ),
    "loss": Section("The cross-entropy, and the terms beside it."),
    "loss.cross_entropy": Field(1.0, "Its weight. At 0, the other terms replace it.", NOT_NEGATIVE, before=1.0),
    "loss.class_weights": Field(
        (),
        "The cross-entropy's weight for each class. If classes overlap, for the pixels that have it.",
        (_are_class_weights, "numbers, 0 or more and not all 0"),
        before=(),
    ),
    "loss.balance": Field(
        "",
        "Compute class_weights from the training masks, by this rule.",
        one_of("enet", "median", "mild", ""),
        before="",
    ),
    "loss.label_smoothing": Field(0.0, "Label smoothing.", BELOW_ONE, before=0.0),
    "loss.ohem": Field(
        0.0, "OHEM: if set, as 0.7, count only the pixels whose true class is less likely than this.", SHARE, before=0.0
    ),
    "loss.ohem_keep": Field(0.1, "The least share of each image's pixels that OHEM keeps.", SHARE, before=0.1),
    "loss.dice": Field(0.0, "The weight of the Dice loss.", NOT_NEGATIVE, before=0.0),
    "loss.lovasz": Field(0.0, "The weight of the Lovász-softmax loss.", NOT_NEGATIVE, before=0.0),
    "loss.terms": Field(
        {},
        "Your own terms, as `{name: use(function, weight=...)}`.",
        before={},
        change=Change.STEPS,
        code=Code.TRAINING,
    ),
    "unlabelled": Section("Weak-to-strong consistency training, for a run that has unlabelled images.", Change.STEPS),
    "unlabelled.weight": Field(
        1.0, "The weight of the loss on the EMA teacher's labels. At 0 the run is supervised.", NOT_NEGATIVE, before=1.0
    ),
    "unlabelled.burn_in": Field(
        50, "The first steps, which are supervised: a new teacher is often wrong.", NOT_NEGATIVE, before=50
    ),
    "unlabelled.confidence": Field(0.95, "The least probability of a pixel's pseudo-label.", SHARE, before=0.95),
    "unlabelled.colour": Field(0.5, "As augment.colour, for the student's strong views.", BELOW_ONE, before=0.5),
    "unlabelled.hue": Field(0.25, "Their hue changes by up to this share of a turn.", zero_to(0.5), before=0.25),
    "unlabelled.grey": Field(0.2, "The chance that a strong view is grey.", SHARE, before=0.2),
    "unlabelled.blur": Field(0.5, "The chance that it is blurred.", SHARE, before=0.5),
    "unlabelled.cutmix": Field(0.5, "The chance that it gets a box of another image.", SHARE, before=0.5),
    "unlabelled.transforms": Field(
        (), "Your own strong transforms, as `[use(function)]`. They must move no pixel.", before=(), code=Code.TRAINING
    ),
    "inference": Section(
        "What evaluate and predict do unless told. Training's evaluation uses only the window.", Change.FREE
    ),
    "inference.window": Field(
        (),
        "Slide a window of this side, or height,width. With none (--window=0), each image is run whole.",
        (_is_window, f"a side, or height,width, of 16 pixels or more and at most {MAX_WINDOW:,}"),
        before=(),
        change=Change.SCORING,
    ),
    "inference.overlap": Field(
        0.33, "The share of a window that the next one covers too.", BELOW_ONE, before=0.33, change=Change.SCORING
    ),
    "inference.scales": Field(
        (1.0,),
        "Average over the image at these scales, as 0.75,1,1.25.",
        (lambda scales: 0.1 <= min(scales) <= max(scales) <= 4, "one or more from 0.1 to 4"),
        before=(1.0,),
    ),
    "inference.flip": Field(False, "Average with the mirrored image too.", before=False),
    "model": Section("The network."),
    "model.name": Field(
        "deeplabv3plus", "The head: deeplabv3plus, unet, mlp, subpixel, or `use(Class)`.", code=Code.INFERENCE
    ),
    "model.backbone": Field(
        "resnet18",
        "resnet18, resnet34, resnet50, resnet101, xception65, dinov2, or `use(Class)`.",
        code=Code.INFERENCE,
    ),
    "model.output_stride": Field(16, "The stride of the backbone's last features.", one_of(8, 16, 32)),
    "model.norm": Field("bn", "bn for BatchNorm, or gn for GroupNorm.", one_of("bn", "gn")),
    "model.align_corners": Field(False, "Upsample with aligned corners, and not with half-pixel centres."),
    "model.width": Field(128, "Channels in the head.", _WIDTH),
    "model.rates": Field(
        (6, 12, 18),
        "The dilation rates of DeepLab's ASPP.",
        (lambda rates: all(0 < rate <= 1000 for rate in rates), "dilations above 0 and at most 1,000"),
    ),
    "model.dropout": Field(0.1, "The head's dropout rate.", BELOW_ONE),
    "model.auxiliary": Field(
        0.0, "The weight, as 0.4, of an auxiliary head on earlier features. 0 means none.", NOT_NEGATIVE, before=0.0
    ),
    "model.detail": Field(
        0,
        "Channels of two small convolutions that give the head features at strides 2 and 4. 0 means none.",
        NOT_NEGATIVE,
        before=0,
    ),
    "model.zoom": Field(
        1.0, "DINOv2 sees the image at this scale.", (lambda zoom: 0.1 <= zoom <= 8, "from 0.1 to 8"), before=1.0
    ),
    "model.pixel_mean": Field(
        (0.485, 0.456, 0.406),
        "The means to normalise 8-bit RGB by. Pretrained weights bring their own.",
        (lambda rgb: len(rgb) == 3 and 0 <= min(rgb) <= max(rgb) <= 1, "three numbers from 0 to 1"),
    ),
    "model.pixel_std": Field(
        (0.229, 0.224, 0.225),
        "The RGB standard deviations to normalise by.",
        (lambda rgb: len(rgb) == 3 and min(rgb) > 0, "three numbers above 0"),
    ),
    "model.vit": Section("DINOv2's shapes. Pretrained weights set them."),
    "model.vit.width": Field(384, "The model's dimension.", _WIDTH, before=384),
    "model.vit.layers": Field(12, "Transformer layers.", up_to(MOST_LAYERS), before=12),
    "model.vit.heads": Field(6, "Attention heads.", POSITIVE, before=6),
    "model.vit.hidden": Field(1536, "The width of the feed-forward layers.", _WIDTH, before=1536),
    "model.vit.patch": Field(14, "A patch's side, in pixels.", up_to(1000), before=14),
    "model.vit.grid": Field(37, "Patches along a side of the position embedding.", up_to(1000), before=37),
    "model.vit.epsilon": Field(1e-6, "LayerNorm's epsilon.", POSITIVE, before=1e-6),
}
