"""The rules. Each is a plain function of the fingerprint, the machine and earlier choices, and says why.

On two CPU cores their constants are those of the hand-set recipes for CamVid, which are all that has been measured.
After `resolution`, the fingerprint is at the working resolution.
"""

import math
from typing import Any, NamedTuple

from common.hardware.capacity import format_size
from common.io.console import count
from segmentation.auto.fingerprint import Fingerprint
from segmentation.auto.machine import Machine

GIB = 2**30


class Choice(NamedTuple):
    values: dict[str, Any]  # By the fields' dotted names.
    reason: str
    is_indivisible: bool = False  # If the user has set one of the fields, the others are left alone too.


class Network(NamedTuple):
    """The backbone that was decided on."""

    is_pretrained: bool
    layers: int = 0  # These two are a transformer's.
    width: int = 0
    has_adapters: bool = False

    @property
    def is_transformer(self) -> bool:
        return self.layers > 0


class Effort(NamedTuple):
    """How much a kind of machine can afford. Sizes are in pixels at the working resolution."""

    image_side: int  # An image of more pixels than its square is worth shrinking,
    least_thickness: float  # as long as every class stays this thick,
    usual_thickness: float  # and the median class this thick.
    transformer_crop: int
    convolutional_crop: int
    transformer_batch: int
    convolutional_batch: int
    passes: int  # Over the labelled pixels, for a pretrained transformer.
    least_steps: int
    most_steps: int


CPU = Effort(512, 2, 10, 160, 192, 3, 8, passes=3, least_steps=800, most_steps=20_000)
ACCELERATOR = Effort(768, 6, 24, 320, 512, 16, 16, passes=40, least_steps=2000, most_steps=40_000)

_SCALES = 1, 3 / 4, 1 / 2, 1 / 3, 1 / 4, 1 / 6, 1 / 8, 1 / 12, 1 / 16
_FINEST_STRIDE = 2  # Of any head's logits.
_MOST_ENLARGED = 2**21  # Pixels. An image is enlarged whole for each crop.
_LEAST_STROKE = 1  # A scribble that is shrunk any thinner may fall between the pixels' centres, and be lost.
_THIN = 8  # Twice the stride of DeepLab's logits.
_CROP_UNIT = 32
_SMALLEST_CROP = 64
_MOST_DEV_IMAGES = 200
_DOMINANT = 0.75
_RARE = 0.25  # Of the share that each class would have if all were as common.
_TRANSFORMER_PIXELS_A_CORE = 92e6  # What DINOv2-small trains on in about three quarters of an hour.
_CONVOLUTIONAL_PIXELS_A_CORE = 350e6  # The same for ResNet-18.
_PSEUDO_LABEL_COST = 3.5  # Of a step with unlabelled images, in ordinary steps.
_SCORING_SHARE = 0.05  # Of the training time.
_SCORED_PIXEL_COST = 0.5  # In trained pixels, with the windows' overlap.
_MOST_EVALUATIONS = 10
_RESNET_WEIGHTS = {name: f"timm/{name}.a1_in1k" for name in ("resnet18", "resnet34", "resnet50", "resnet101")}


def effort(machine: Machine) -> Effort:
    return CPU if machine.is_cpu else ACCELERATOR


def hold_out(images: int) -> Choice:
    """A fifth of a small set, and never none if there are two images."""
    share = 0.2 if images < 100 else 0.1
    held = min(max(int(share * images), 1), _MOST_DEV_IMAGES, images - 1)
    reason = f"There is no val split, so this holds out {held:,} of {count(images, 'image')} to score on."
    return Choice({"data.dev_fraction": held / images}, reason)


def resolution(data: Fingerprint, machine: Machine) -> Choice:
    """Shrinks large images, but never so far that the objects get too thin to find."""
    limits = effort(machine)
    name, thinnest = data.thinnest
    usual = data.usual_thickness
    size = f"Images are {data.width:,} x {data.height:,}"
    wanted = next((scale for scale in _SCALES if scale**2 * data.pixels <= limits.image_side**2), _SCALES[-1])
    least = max(limits.least_thickness / thinnest, limits.usual_thickness / usual, _LEAST_STROKE / data.stroke)
    scale = max(wanted, min((scale for scale in _SCALES if scale >= least), default=1))
    objects = f"the thinnest class, {name!r}, is {thinnest:.1f} pixels across and the median one {usual:.1f}"
    if data.is_scribbled:
        objects = f"the thinnest scribbles are {data.stroke:.1f} pixels across"
    if usual < _FINEST_STRIDE and max(data.pixels, math.prod(data.largest)) <= _MOST_ENLARGED:
        scale = 2
        reason = f"{size}, and {objects}, which is finer than the logits."
    elif scale > wanted:
        reason = f"{size}, but {objects}, so they are {'shrunk no further' if scale < 1 else 'not shrunk'}."
    elif scale < 1:
        reason = f"{size}, which is more than is needed: {objects}." if data.thicknesses else f"{size}, which is large."
    else:
        reason = f"{size}, which is small enough."
    max_side = _max_side(data, scale, useful=max(least, limits.image_side / math.sqrt(data.pixels)))
    if max_side:
        scale = 1
        reason += " Their sizes vary, so the largest are shrunk the most."
    return Choice({"resolution.scale": float(scale), "resolution.max_side": max_side}, reason, is_indivisible=True)


def backbone(machine: Machine) -> Choice:
    if machine.memory < GIB:
        weights = _RESNET_WEIGHTS["resnet18"]
        return _start("resnet18", weights, f"{format_size(machine.memory)} is too little for a transformer.")
    return weights_for("dinov2", machine)


def weights_for(name: str, machine: Machine) -> Choice:
    if name != "dinov2":
        weights = _RESNET_WEIGHTS.get(name, "")
        return _start(name, weights, "They are ImageNet's." if weights else "Keel knows of no weights for it.")
    if machine.is_cpu or machine.memory < 16 * GIB:
        return _start(name, "facebook/dinov2-small", "DINOv2 learns the most from few labels, and this is the fastest.")
    return _start(name, "facebook/dinov2-base", "DINOv2 learns the most from few labels, and there is room for base.")


def backbone_from_scratch() -> Choice:
    return _start("resnet18", "", "From random weights, a small convolutional network learns the soonest.")


def head(data: Fingerprint, network: Network, name: str = "", needs_strides: bool = False) -> Choice:
    """`name` is the user's head, if any. `needs_strides` says that they asked for detail layers or an output stride."""
    is_thin = data.usual_thickness < _THIN
    thickness = f"The median class is {data.usual_thickness:.1f} pixels across"
    if name == "subpixel" or (network.is_transformer and not (name or needs_strides or is_thin)):
        reason = "Patches are coarse, so it sees the image enlarged, and labels the cells within each patch."
        return _head("subpixel", width=256, output_stride=8, detail=0, zoom=1.75, reason=reason)
    if network.is_transformer:
        reason = "Patches are coarse, so it sees the image enlarged, and the head also gets the pixels."
        if is_thin:
            reason = f"{thickness}. {reason}"
        return _head("unet", width=160, output_stride=8, detail=24, zoom=1.5, reason=reason)
    if is_thin:
        reason = f"{thickness}, which needs logits at stride 2."
        return _head("unet", width=128, output_stride=16, detail=16, zoom=1.0, reason=reason)
    return _head("deeplabv3plus", 128, 16, detail=0, zoom=1.0, reason="Most objects are thick enough for stride 4.")


def frozen(data: Fingerprint, machine: Machine, network: Network) -> Choice:
    if not (network.is_transformer and network.is_pretrained and machine.is_cpu) or network.has_adapters:
        return Choice({"freeze": ()}, "Freezing only saves time for a pretrained transformer that trains on a CPU.")
    layers = tuple(f"backbone.layers.{number}" for number in range(network.layers // 2))
    if data.is_rgb:
        return Choice({"freeze": ("backbone.embedding", *layers)}, "A CPU then spares half of the backward pass.")
    return Choice({"freeze": layers}, "The images are not RGB, so the patch embedding must learn their bands.")


def rates(network: Network) -> Choice:
    if not network.is_pretrained:
        return _rates(2e-3, slow=1.0, decay=1.0, reason="Every layer starts afresh.")
    if network.is_transformer and not network.has_adapters:
        return _rates(3e-3, slow=0.008, decay=0.9, reason="A transformer forgets at the rate of a new head.")
    return _rates(1e-3, slow=1.0, decay=1.0, reason="One rate suits the pretrained backbone and the head.")


def crop(data: Fingerprint, machine: Machine, network: Network) -> Choice:
    """The machine's usual one, or up to twice that to take in thick objects. Two must fit the memory."""
    usual = _usual_crop(machine, network)
    side = usual
    reason = "It is the usual one for this backbone and machine."
    if usual < 2 * data.usual_thickness < math.inf:
        side = min(_CROP_UNIT * math.ceil(2 * data.usual_thickness / _CROP_UNIT), 2 * usual)
        reason = f"The median class is {data.usual_thickness:.0f} pixels across, and a crop should show its edges."
    affordable = int(math.sqrt(_pixels_that_fit(data, machine, network) / 2)) // _CROP_UNIT * _CROP_UNIT
    if affordable < side:
        side = max(affordable, _SMALLEST_CROP)
        reason = f"Two larger crops would not fit in {format_size(machine.memory)}."
    height = min(side, data.height)
    width = min(side, data.width)
    if min(height, width) < side:
        reason = f"The model sees images of only {data.width:,} x {data.height:,}."
    values = {"augment.crop_size": height, "augment.crop_width": 0 if width == height else width}
    return Choice(values, reason, is_indivisible=True)


def batch(data: Fingerprint, machine: Machine, network: Network, crop: tuple[int, int]) -> Choice:
    """The pixels of the machine's usual batch, in crops of this size. BatchNorm needs two."""
    limits = effort(machine)
    usual = limits.transformer_batch if network.is_transformer else limits.convolutional_batch
    pixels = usual * _usual_crop(machine, network) ** 2
    size = min(max(round(pixels / math.prod(crop)), 2), 2 * usual)
    reason = f"A step then has {size * math.prod(crop):,} pixels, which suits this machine."
    if not machine.is_cpu and machine.devices > 1:
        size = machine.devices * max(math.ceil(size / machine.devices), 2)
        reason = f"That is {size // machine.devices} for each device."
    affordable = machine.devices * (_pixels_that_fit(data, machine, network) // math.prod(crop))
    if affordable < size:
        size = max(affordable, 2)
        reason = f"More would not fit in {format_size(machine.memory)} a device."
    if data.images < size:
        size = data.images
        reason = "There are no more images. If they are large, cutting them into tiles allows more."
    return Choice({"batch_size": size}, reason)


def sampling(data: Fingerprint) -> Choice:
    if data.is_scribbled:
        reason = "Few pixels are labelled, so every crop seeks out a class."
        return Choice({"augment.rare": 1.0, "augment.dominant": 1.0}, reason)
    name, share = _rarest(data)
    if not _is_imbalanced(data):
        return Choice({"augment.rare": 0.0, "augment.dominant": 1.0}, f"No class is rare: {name!r} has {share:.1%}.")
    reason = f"{name!r} has only {share:.2%} of the pixels, so half of the crops seek out a class."
    # Where one class fills most images, drawing a crop again would seldom help.
    commonest = max(*data.shares.values(), 1 - sum(data.shares.values()))
    return Choice({"augment.rare": 0.5, "augment.dominant": _DOMINANT if commonest < _DOMINANT else 1.0}, reason)


def mirroring(data: Fingerprint) -> Choice:
    """A mirrored left lung looks like a right one, and would keep its label."""
    lefts = [name for name in data.shares if "left" in name.lower()]
    rights = [name for name in data.shares if "right" in name.lower()]
    if lefts and rights:
        return Choice({"augment.flip": False}, f"A mirror would confuse {lefts[0]!r} and {rights[0]!r}.")
    return Choice({"augment.flip": True}, "Turn it off if a class depends on left and right.")


def loss(data: Fingerprint, has_weights: bool = False) -> Choice:
    """`has_weights` says that the user has given class weights."""
    reason = "Dice counts each class alike, as mIoU does."
    if has_weights or not _is_imbalanced(data):
        return Choice({"loss.dice": 1.0, "loss.balance": ""}, reason)
    return Choice({"loss.dice": 1.0, "loss.balance": "mild"}, f"{reason} Rare classes also weigh more.")


def length(data: Fingerprint, machine: Machine, network: Network, step_pixels: int) -> Choice:
    """A few passes over the labelled pixels, within what the cores of a CPU get through in under an hour."""
    limits = effort(machine)
    slowness = 1 if network.is_transformer else 2
    if not network.is_pretrained:
        slowness = 4
    passes = slowness * limits.passes
    wanted = passes * data.images * data.pixels / step_pixels
    steps = min(max(wanted, limits.least_steps), limits.most_steps)
    reason = f"That is {passes} passes over the pixels of {count(data.images, 'image')}."
    if steps != wanted:
        amount = "few" if steps > wanted else "many"
        reason = f"{passes} passes over {count(data.images, 'image')} would be too {amount} steps."
    if machine.is_cpu:
        pixels_a_core = _TRANSFORMER_PIXELS_A_CORE if network.is_transformer else _CONVOLUTIONAL_PIXELS_A_CORE
        affordable = machine.cores * pixels_a_core / (step_pixels * _step_cost(data))
        if affordable < steps:
            steps = affordable
            smallest = "DINOv2-small" if network.is_transformer else "ResNet-18"
            reason = f"With {smallest}, that is about 45 minutes' work for {count(machine.cores, 'core')}."
    values = {"total_step": max(int(round(steps, -2)), 100), "num_epoch": 0, "min_step": 0}
    return Choice(values, reason, is_indivisible=True)


def scoring(data: Fingerprint, steps: int, step_pixels: int) -> Choice:
    """As often as takes a small share of the time."""
    training = steps * step_pixels * _step_cost(data)
    evaluation = _SCORED_PIXEL_COST * max(data.dev_images, 1) * data.pixels
    times = min(int(_SCORING_SHARE * training / evaluation), _MOST_EVALUATIONS)
    if times < 2:
        return Choice({"eval_every": 0}, "The dev set is slow beside this run, so it is scored only at the end.")
    return Choice({"eval_every": math.ceil(steps / times)}, f"Scoring {times} times adds little to the run.")


def inference(data: Fingerprint, network: Network, crop: tuple[int, int]) -> Choice:
    """A model should see about as much at once as it did in training. A convolutional one minds less."""
    growth = 1.2 if network.is_transformer else 4
    window = [min(16 * math.ceil(growth * side / 16), 4096) for side in crop]
    if data.height <= window[0] and data.width <= window[1]:
        return Choice({"inference.window": ()}, "Images are small enough beside a crop to be run whole.")
    sides = tuple(window) if window[0] != window[1] else (window[0],)
    return Choice({"inference.window": sides}, "A whole image is much larger than the crops that it learns from.")


def _max_side(data: Fingerprint, scale: float, useful: float) -> int:
    """For pictures of mixed sizes, in place of `scale`, or else 0.

    Where the median image keeps its size, the others may have up to `useful` times that.
    """
    if not data.has_mixed_sizes or scale > 1:
        return 0
    median_side = max(data.height, data.width)
    if scale < 1:
        return round(scale * median_side)
    max_side = round(max(useful, 1) * median_side)
    return max_side if max_side < max(data.largest) else 0


def _start(name: str, weights: str, reason: str) -> Choice:
    return Choice({"model.backbone": name, "init_from_pretrained_model": weights}, reason)


def _head(name: str, width: int, output_stride: int, detail: int, zoom: float, reason: str) -> Choice:
    values = {"name": name, "width": width, "output_stride": output_stride, "detail": detail, "zoom": zoom}
    return Choice({f"model.{field}": value for field, value in values.items()}, reason)


def _rates(rate: float, slow: float, decay: float, reason: str) -> Choice:
    return Choice({"learning_rate": rate, "slow.rate": slow, "layer_decay.rate": decay}, reason)


def _usual_crop(machine: Machine, network: Network) -> int:
    limits = effort(machine)
    return limits.transformer_crop if network.is_transformer else limits.convolutional_crop


def _step_cost(data: Fingerprint) -> float:
    return _PSEUDO_LABEL_COST if data.has_pseudo_labels else 1


def _pixels_that_fit(data: Fingerprint, machine: Machine, network: Network) -> int:
    """Of labelled crops on one device, roughly. The memory plan then sizes the compiled step, and makes it fit."""
    parameters = 12 * network.layers * network.width**2 if network.is_transformer else 13e6
    state = 20 * parameters  # Weights, gradients, two moments and the moving average, in float32.
    a_pixel = 2000 + (network.layers * network.width if network.is_transformer else 1000)
    return max(int((0.8 * machine.memory - state) / (a_pixel * _step_cost(data))), 0)


def _rarest(data: Fingerprint) -> tuple[str, float]:
    return min(data.shares.items(), key=lambda one: one[1])


def _is_imbalanced(data: Fingerprint) -> bool:
    """Where classes overlap, each is weighed against the pixels without it."""
    _, share = _rarest(data)
    return share < _RARE / (2 if data.multi_label else len(data.shares))
