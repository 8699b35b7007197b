"""DINOv2-small, fine-tuned on CamVid. docs/results.md has what to expect.

    python -m segmentation.train --config=configs/dinov2_camvid.py:subpixel --dataset_path=camvid
    python -m segmentation.evaluate --model=runs/dinov2_camvid-subpixel --dataset_path=camvid --split=test

With no variant the head is a U-Net. `:subpixel` has the sub-pixel head, smaller patches and layer-wise rate decay.
"""

from ml_collections import ConfigDict

from configs import base, deeplab_camvid


def get_config(variant: str = "") -> ConfigDict:
    config = deeplab_camvid.get_config()
    config.recipe = "configs/dinov2_camvid.py"
    config.init_from_pretrained_model = "facebook/dinov2-small"
    config.freeze = ("backbone.embedding", *(f"backbone.layers.{number}" for number in range(6)))
    config.update(batch_size=4, total_step=1800, learning_rate=5e-3, eval_every=0, checkpoint_every=300)
    config.slow.rate = 0.01
    config.schedule.warmup = 0.04
    config.average.ema = 0.99
    config.augment.update(crop_size=160, scales=(0.85, 1.3), dominant=0.75, rare=0.5)
    config.loss.update(balance="mild", dice=1.0)
    # Thin things need small patches, so the image is enlarged. Windows then keep it to about a crop's tokens.
    config.model.update(name="unet", backbone="dinov2", output_stride=8, zoom=1.5, width=160, detail=24)
    config.inference.update(window=(192,), overlap=0.125)
    return base.with_variant(config, variant, subpixel=subpixel)


def subpixel(config: ConfigDict) -> None:
    config.update(batch_size=3, total_step=2400, learning_rate=3e-3)
    config.slow.rate = 0.008
    config.layer_decay.rate = 0.9
    config.schedule.update(name="polynomial", power=1.0)
    config.optimizer.beta2 = 0.95
    config.model.update(name="subpixel", zoom=1.75, width=256, detail=0)
    config.inference.scales = (1.0, 1.3)
