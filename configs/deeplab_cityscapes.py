"""PaddlePaddle's DeepLabv3+ on Xception-65, with its defaults. See docs/migrating.md.

    python -m segmentation.train --config=configs/deeplab_cityscapes.py --dataset_path=cityscapes

It has not been trained at full length here.
"""

from ml_collections import ConfigDict

from configs import deeplab


def get_config() -> ConfigDict:
    config = deeplab.get_config("large")
    config.recipe = "configs/deeplab_cityscapes.py"
    config.update(batch_size=4, total_step=500_000, learning_rate=1e-3, eval_every=10_000, log_every=10)
    config.schedule.warmup = 0.0
    config.optimizer.update(weight_decay=4e-5, clip_norm=0.0, no_decay=("*.depthwise.*", "*norm.*", "*.bn*"))
    config.augment.update(scales=(0.5, 1.0, 4.0), colour=0.0)
    config.model.update(backbone="xception65", output_stride=16, rates=(6, 12, 18), align_corners=True)
    config.model.update(pixel_mean=(0.5, 0.5, 0.5), pixel_std=(0.5, 0.5, 0.5))
    return config
