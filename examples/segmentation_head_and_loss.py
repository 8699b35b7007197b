"""A segmentation head and a loss term of one's own, trained on the synthetic demo.

python -m examples.segmentation_head_and_loss [WORKDIR]
"""

import sys

import jax.numpy as jnp
import optax
from flax import nnx

import segmentation
from common import Term, use
from configs import deeplab


class FPNHead(nnx.Module):
    """Adds each level of features to the next finer one. `width` is config.model.width."""

    def __init__(self, channels, classes, *, width, rngs):
        self.laterals = nnx.List([segmentation.ConvUnit(count, width, rngs=rngs) for count in channels])
        self.classifier = nnx.Linear(width, classes, rngs=rngs)

    def __call__(self, features, mode):  # From fine to coarse, each (rows, height, width, channels).
        levels = [lateral(x, mode) for lateral, x in zip(self.laterals, features, strict=True)]
        x = levels[-1]
        for finer in reversed(levels[:-1]):
            x = finer + segmentation.upsample(x, finer.shape[1:3])
        return self.classifier(x)  # Keel upsamples the logits to the image's size.


def focal(outputs, rows, gamma):  # outputs.logits is (rows, height, width, classes).
    # outputs.labels is rows["mask"] with a valid class in place of the ignore label.
    nats = optax.softmax_cross_entropy_with_integer_labels(outputs.logits, outputs.labels)
    each = (1 - jnp.exp(-nats)) ** gamma * nats
    return Term(each.sum(where=outputs.mask), outputs.mask.sum())


def get_config():
    config = deeplab.get_config()
    config.model.name = use(FPNHead)
    config.loss.terms.focal = use(focal, gamma=2, weight=0.5)  # Logged as loss_focal.
    return config


def main(config):
    run = segmentation.fit(config)
    scores = run.model.evaluate(run.model.config.data.path)
    worst = min(scores.examples, key=lambda example: example["miou"])
    print(f"mIoU {scores.metrics['miou']:.1%}. The worst image is {worst['file']}, at {worst['miou']:.1%}.")


if __name__ == "__main__":
    config = get_config()
    config.workdir = sys.argv[1] if sys.argv[1:] else "runs/fpn"
    main(config)
