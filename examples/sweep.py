"""A sweep over the learning rate, SpecAugment and seeds, on the speech demo. It ends in one report.

Run it as `python -m examples.sweep [FOLDER]`. Run it again to resume: a run that has finished is not trained twice.
"""

import itertools
import sys

import asr
import common
from configs import ds2


def sweep(config, folder, learning_rates=(1e-3, 5e-3), frequency_masks=(0, 2), seeds=(0, 1, 2)):
    runs = []
    for rate, masks, seed in itertools.product(learning_rates, frequency_masks, seeds):
        config.update(workdir=f"{folder}/lr{rate}-masks{masks}-seed{seed}", learning_rate=rate, seed=seed)
        config.augment.frequency_masks = masks
        runs.append(asr.fit(config))
    return common.compare(runs, f"{folder}/comparison.html")


if __name__ == "__main__":
    config = ds2.get_config()
    config.total_step = 300
    config.model.update(conv_channels=8, rnn_layers=1, rnn_width=64)  # Small, for a CPU.
    config.data.buckets = 1  # Each run then compiles one step.
    comparison = sweep(config, sys.argv[1] if sys.argv[1:] else "runs/sweep")
    print(comparison)
    best = min(comparison.groups, key=lambda group: group.metrics["cer"].mean)
    print(f"The lowest mean CER is with {best.label}")
