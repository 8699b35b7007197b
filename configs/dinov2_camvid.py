"""DINOv2-small under a U-Net head, fine-tuned on CamVid. docs/results.md has what to expect.

python -m segmentation.train --config=configs/dinov2_camvid.py --dataset_path=camvid
python -m segmentation.evaluate --model=runs/dinov2_camvid --dataset_path=camvid --split=test
"""

from ml_collections import ConfigDict

from configs import deeplab_camvid


def get_config() -> ConfigDict:
    config = deeplab_camvid.get_config()
    config.init_from_pretrained_model = "facebook/dinov2-small"
    config.freeze = ("backbone.embedding", *(f"backbone.layers.{number}" for number in range(6)))
    config.update(batch_size=4, total_step=1200, learning_rate=2e-3, eval_every=400, checkpoint_every=400)
    config.slow.rate = 0.03
    config.schedule.warmup = 0.05
    config.average.ema = 0.99
    config.augment.update(crop_size=224, scales=(0.8, 1.4), dominant=0.75, rare=0.4)
    config.loss.dice = 1.0
    config.model.update(name="unet", backbone="dinov2", output_stride=8, detail=16)
    return config
