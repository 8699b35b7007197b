"""DeepLabv3+ on ResNet-50 for Cityscapes, at mmsegmentation's settings. It has not been trained here.

    python -m segmentation.train --config=configs/deeplab_r50_cityscapes.py --dataset_path=cityscapes

docs/results.md has the published figures, and what differs.
"""

from ml_collections import ConfigDict

from configs import deeplab


def get_config() -> ConfigDict:
    config = deeplab.get_config("large")
    config.recipe = "configs/deeplab_r50_cityscapes.py"
    config.update(init_from_pretrained_model="timm/resnet50.a1_in1k", eval_every=8000)
    config.schedule.update(warmup=0.0, final=0.01)
    config.optimizer.update(no_decay=(), clip_norm=0.0)
    config.augment.update(crop_size=512, crop_width=1024, scales=(0.5, 1.25, 2.0), dominant=0.75)
    config.model.update(backbone="resnet50", width=512, auxiliary=0.4)
    return config
