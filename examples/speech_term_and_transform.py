"""Trains on the speech demo with a loss term and an augmentation of one's own, and shows the worst utterance.

python examples/speech_term_and_transform.py
"""

import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

import asr
from common import Run, Term, use
from configs import ds2


def entropy(outputs: asr.Outputs, rows: dict) -> Term:
    """Runs in the train step. `log_probs` is (rows, frames, symbols), and `mask` is (rows, frames)."""
    each_frame = -(jnp.exp(outputs.log_probs) * outputs.log_probs).sum(-1)
    return Term(each_frame.sum(where=outputs.mask), outputs.mask.sum())


def hiss(example: dict, rng: np.random.Generator, snr_db: float) -> dict:
    """Runs in the loader, on NumPy arrays. It adds white noise."""
    samples = example["samples"]
    level = samples.std() * 10 ** (-snr_db / 20)
    return example | {"samples": samples + rng.normal(0, level, len(samples))}


def main(config: ConfigDict) -> Run:
    config.loss.terms = {"entropy": use(entropy, weight=0.1)}  # Logged as loss_entropy.
    config.augment.transforms = [use(hiss, snr_db=30.0)]
    run = asr.fit(config)

    scores = run.model.evaluate(config.data.dev_manifest[0])
    worst = max(scores.examples, key=lambda example: example["wer"])
    print(f"WER {scores.metrics['wer']:.2%}. The worst utterance is {worst['file']}:")
    print(f"  reference:  {worst['reference']}\n  hypothesis: {worst['hypothesis']}")
    return run


if __name__ == "__main__":
    from asr import demo

    recipe = ds2.get_config()
    recipe.workdir = "runs/entropy"
    recipe.data.update(train_manifest=[demo.TRAIN], dev_manifest=[demo.DEV])
    main(recipe)
