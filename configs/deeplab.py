"""DeepLabv3+ on ResNet-18 for a small data set.

    python -m segmentation.train    # the synthetic demo
    python -m segmentation.train --dataset_path=P --workdir=runs/mine

It starts from scratch so that it runs offline. On photographs, add
`--init_from_pretrained_model=timm/resnet18.a1_in1k`. `configs/deeplab.py:large` has the full-size
head, crops and schedule, for Cityscapes on accelerators.
"""

from ml_collections import ConfigDict

from configs import base


def get_config(variant: str = "") -> ConfigDict:
    config = base.for_task("segmentation")
    config.recipe = "configs/deeplab.py"
    config.update(batch_size=8, num_epoch=30, min_step=400, learning_rate=2e-3)
    config.update(log_every=20, eval_every=200, checkpoint_every=200)
    return base.with_variant(config, variant, large=_large)


def _large(config: ConfigDict) -> None:
    config.update(total_step=80_000, learning_rate=0.01, eval_every=4000, checkpoint_every=1000, log_every=50)
    config.optimizer.update(name="sgd", weight_decay=5e-4)
    config.schedule.update(name="polynomial", warmup=0.01)
    config.augment.update(crop_size=769, scales=(0.5, 2.0))
    config.model.update(output_stride=8, width=256, rates=(12, 24, 36))
