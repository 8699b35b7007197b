"""DINOv2-small on CamVid with 24 labelled images, and the train split's other 343 as unlabelled ones.

    python -m segmentation.train --config=configs/semi_camvid.py --dataset_path=camvid
    python -m segmentation.train --config=configs/semi_camvid.py:supervised --dataset_path=camvid

`:supervised` takes the same updates on the same crops of the 24, with no pseudo-labels. See docs/unlabelled.md.
"""

from ml_collections import ConfigDict

from configs import base, dinov2_camvid


def get_config(variant: str = "") -> ConfigDict:
    config = dinov2_camvid.get_config("subpixel")
    config.recipe = "configs/semi_camvid.py"
    config.update(batch_size=2, total_step=800, checkpoint_every=200)
    config.slow.rate = 0.005
    config.model.zoom = 1.0
    config.augment.crop_size = 168
    config.inference.update(window=(196,), scales=(1.0,))
    config.unlabelled.burn_in = 400
    config.data.labelled_images = 24
    return base.with_variant(config, variant, supervised=lambda config: config.unlabelled.update(weight=0.0))
