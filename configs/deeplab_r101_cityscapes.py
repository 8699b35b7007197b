"""configs/deeplab_r50_cityscapes.py on ResNet-101. It has not been trained here.

python -m segmentation.train --config=configs/deeplab_r101_cityscapes.py --dataset_path=cityscapes
"""

from ml_collections import ConfigDict

from configs import deeplab_r50_cityscapes


def get_config() -> ConfigDict:
    config = deeplab_r50_cityscapes.get_config()
    config.recipe = "configs/deeplab_r101_cityscapes.py"
    config.init_from_pretrained_model = "timm/resnet101.a1_in1k"
    config.model.backbone = "resnet101"
    return config
