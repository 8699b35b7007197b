"""Refuses fields that are each valid, but don't go together."""

from ml_collections import ConfigDict

from common.io.console import count
from common.io.errors import Refusal


def refuse_conflicts(config: ConfigDict) -> None:
    weights = config.data.train_weights
    manifests = config.data.train_manifest
    if weights and len(weights) != len(manifests):
        raise Refusal(
            f"--train_weights has {count(len(weights), 'weight')} for {count(len(manifests), 'training set')}. "
            "Give one for each --train_manifest, in the same order."
        )
    if not (config.loss.ctc or config.loss.terms or config.loss.inter_ctc or config.hybrid.attention):
        raise Refusal("config.loss.ctc is 0, and nothing replaces it. Add a term to config.loss.terms.")
    if config.data.batch_seconds and config.data.shuffle != "buckets":
        raise Refusal("config.data.batch_seconds fills batches bucket by bucket. Add --shuffle_method=buckets.")
    if config.unpaired.sentences and not (config.hybrid.attention or config.decoder.lm == "transcripts"):
        raise Refusal(
            "--unpaired_text trains an attention decoder, and this model has none. Use --config=configs/semi_an4.py, "
            "add --config.hybrid.attention=0.5, or make a language model of it with --config.decoder.lm=transcripts."
        )
    if config.data.mean_std_path and config.features.convention != "paddle":
        raise Refusal(
            "--mean_std_path is for Paddle's features, and this run has others. "
            "Leave it out, or use --config=configs/ds2_paddle.py."
        )
