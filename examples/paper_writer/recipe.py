"""The writer's settings. The batch, the rate and the length are for about a thousand examples."""

from ml_collections import ConfigDict

from configs import base

TASK = "paper_writer"

_SIZES = "data.min_count", "data.max_words", "data.buckets", "model.width", "model.attention_width", "model.hops"
_RATES = "model.dropout", "model.output_dropout"
LIMITS = {
    **dict.fromkeys(_SIZES, (lambda size: size > 0, "above 0")),
    **dict.fromkeys(_RATES, (lambda rate: 0 <= rate < 1, "at least 0 and below 1")),
    "loss.coverage": (lambda weight: weight >= 0, "0 or more"),
    "data.root": (bool, "the folder that has train.txt and valid.txt, given as --data_path"),
}


def get_config() -> ConfigDict:
    config = base.get_config()
    config.update(task=TASK, workdir="runs/paper_writer", batch_size=16, num_epoch=10, learning_rate=4e-3)
    config.update(eval_every=0, eval_epochs=1)
    config.optimizer.weight_decay = 0.0
    config.data.update(lower=False, min_count=5, max_words=150, buckets=3)
    config.model = dict(name=TASK, width=128, attention_width=64, hops=3, dropout=0.2, output_dropout=0.2, copy=True)
    config.loss = dict(coverage=0.5)
    return config.lock()
