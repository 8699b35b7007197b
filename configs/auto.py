"""A segmenter that configures itself from the data and the machine. See docs/auto.md.

    python -m segmentation.train --config=configs/auto.py --dataset_path=data/mine --workdir=runs/mine

It prints each choice with its reason. A flag or an assignment overrides any of them, and the later ones follow.
`segmentation/auto/rules.py` has the rules.
"""

from ml_collections import ConfigDict

from common.config.editing import leave_undecided
from configs import deeplab

CHOSEN = [
    *("data.multi_label", "data.dev_fraction", "resolution.scale", "resolution.max_side"),
    *("init_from_pretrained_model", "model.backbone", "freeze"),
    *("model.name", "model.width", "model.output_stride", "model.detail", "model.zoom"),
    *("augment.crop_size", "augment.crop_width", "batch_size", "augment.rare", "augment.dominant", "augment.flip"),
    *("loss.balance", "loss.dice", "learning_rate", "slow.rate", "layer_decay.rate"),
    *("total_step", "num_epoch", "min_step", "eval_every", "inference.window"),
]


def get_config() -> ConfigDict:
    config = deeplab.get_config()
    config.recipe = "configs/auto.py"
    config.checkpoint_every = 300
    config.schedule.update(name="polynomial", power=1.0, warmup=0.04)
    config.optimizer.beta2 = 0.95
    config.average.ema = 0.99
    config.augment.scales = (0.85, 1.3)
    config.inference.overlap = 0.125
    leave_undecided(config, CHOSEN)
    return config
