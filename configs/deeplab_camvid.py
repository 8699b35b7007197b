"""DeepLabv3+ on CamVid, from an ImageNet ResNet-18. docs/results.md has what to expect.

python -m segmentation.train --config=configs/deeplab_camvid.py --dataset_path=camvid
python -m segmentation.evaluate --model=runs/deeplab_camvid --dataset_path=camvid --split=test
"""

from ml_collections import ConfigDict

from configs import deeplab


def get_config() -> ConfigDict:
    config = deeplab.get_config()
    config.recipe = "configs/deeplab_camvid.py"
    config.init_from_pretrained_model = "timm/resnet18.a1_in1k"
    config.total_step = 1000
    config.learning_rate = 1e-3
    config.eval_every = config.checkpoint_every = 250
    config.data.label_map = "camvid"
    config.augment.crop_size = 192
    return config
