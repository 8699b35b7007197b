"""DeepLabv3+ on ResNet-18 for a small data set. It documents the segmentation fields.

    python -m segmentation.train    # the synthetic demo
    python -m segmentation.train --dataset_path=P --workdir=runs/mine

It starts from scratch so that it runs offline. On photographs, add
`--init_from_pretrained_model=timm/resnet18.a1_in1k`. `configs/deeplab.py:large` has the full-size
head, crops and schedule, for Cityscapes on accelerators.
"""

from ml_collections import ConfigDict

from configs import base


def get_config(variant: str = "") -> ConfigDict:
    config = base.get_config()
    config.task = "segmentation"
    config.batch_size = 8
    config.num_epoch = 30
    config.min_step = 400
    config.learning_rate = 2e-3
    config.eval_every = config.checkpoint_every = 200
    config.log_every = 20
    config.load_classifier = True  # From a pretrained Keel model, if its classes are the same.
    config.slow.layers = ("backbone",)  # For --backbone_rate.

    config.data.update(
        path="",  # The data set's folder. Empty means the demo.
        num_classes=0,  # 0 takes the number from the label map, or else from the masks.
        class_names=(),  # None means those of the label map, or else the numbers.
        ignore_index=255,  # Pixels with this label count for nothing.
        label_map="auto",  # From mask values to classes. auto follows the layout.
        dev_fraction=0.1,  # Held out of training when there is no val split.
    )
    config.augment = dict(
        crop_size=0,  # The side of a training crop. 0 means 256, or less if the images are smaller.
        crop_width=0,  # If set, crop_size is only the height.
        dominant=1.0,  # Draw a crop again, up to 10 times, if one class has over this share of it.
        rare=0.0,  # The share of each batch that is drawn for the sake of a class, the rarer the likelier.
        # The range by which an image is resized before the crop, even in the logarithm. More numbers bound several
        # ranges, of which one is picked and drawn from evenly.
        scales=(0.75, 1.5),
        flip=True,  # Left to right, half of the time.
        colour=0.25,  # Brightness, contrast and saturation each change by up to this share.
    )
    config.loss = dict(
        class_weights=(),  # One for each class, in the cross-entropy.
        balance="",  # Or compute them from the training masks: enet, median or mild.
        label_smoothing=0.0,
        ohem=0.0,  # If set, as 0.7, count only the pixels whose true class is less likely than this,
        ohem_keep=0.1,  # but at least this share of each image's, the hardest.
        dice=0.0,  # The weights of these two, beside the cross-entropy's 1.
        lovasz=0.0,
    )
    config.inference = dict(  # What evaluate and predict do unless told. Training heeds only the window.
        window=(),  # A side, or (height, width), to slide. None runs each image whole.
        overlap=0.33,
        scales=(1.0,),
        flip=False,
    )
    config.model = dict(
        name="deeplabv3plus",  # The head: deeplabv3plus, unet or mlp.
        backbone="resnet18",  # resnet18, resnet34, resnet50, resnet101, xception65 or dinov2.
        output_stride=16,  # 8, 16 or 32.
        norm="bn",  # BatchNorm, or gn for GroupNorm.
        align_corners=False,  # In upsampling. Otherwise the pixels' centres are at halves.
        width=128,  # Channels in the head.
        rates=(6, 12, 18),  # ASPP dilations.
        dropout=0.1,
        auxiliary=0.0,  # The weight, as 0.4, of a second head on earlier features. 0 means none.
        detail=0,  # Channels of two small convolutions that give the head features at strides 2 and 4. 0 means none.
        zoom=1.0,  # DINOv2 sees the image at this scale.
        vit=dict(width=384, layers=12, heads=6, hidden=1536, patch=14, grid=37, epsilon=1e-6),  # Its weights set these.
        pixel_mean=(0.485, 0.456, 0.406),  # RGB in 0..1. Pretrained weights bring their own.
        pixel_std=(0.229, 0.224, 0.225),
    )
    return base.with_variant(config, variant, large=_large)


def _large(config: ConfigDict) -> None:
    config.update(total_step=80_000, learning_rate=0.01, eval_every=4000, checkpoint_every=1000, log_every=50)
    config.optimizer.update(name="sgd", weight_decay=5e-4)
    config.schedule.update(name="polynomial", warmup=0.01)
    config.augment.update(crop_size=769, scales=(0.5, 2.0))
    config.model.update(output_stride=8, width=256, rates=(12, 24, 36))
