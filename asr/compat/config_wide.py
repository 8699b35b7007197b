"""Released functions that took the whole config, where today's take a section or a value."""

from typing import Any

from ml_collections import ConfigDict

from asr.audio.scanning import measure as measure
from asr.augment.effects import Effects, read_effects
from asr.corpus import Utterance
from asr.data import checks, datasets, unpaired
from asr.text.normalizer import Normalizer
from asr.text.vocabulary import Vocabulary
from common.data.findings import Finding, Findings


def read_checked(
    manifest: str, config: ConfigDict, warnings: list[Finding], *, training: bool, transcribed: bool = True
) -> list[Utterance]:
    normalize = Normalizer(**config.text)
    return checks.read_utterances(
        manifest, config.data, normalize, warnings, training=training, transcribed=transcribed
    )


def choose_vocabulary(texts: list[str], config: ConfigDict, inherited: Vocabulary | None) -> Vocabulary:
    return datasets.build_vocabulary(texts, config.tokens, inherited, config.text.markers == "keep")


def load_references(manifest: str, config: ConfigDict) -> tuple[list[Utterance], Findings]:
    return datasets.read_references(manifest, config.data, Normalizer(**config.text))


def load_effects(config: ConfigDict, findings: Findings, notes: list[str]) -> Effects:
    return read_effects(config.augment, config.data.root, config.data.max_unusable, findings, notes)


def lacks_teacher(config: ConfigDict) -> bool:
    return unpaired.needs_teacher(config.unpaired) and not config.average.ema


def uses_sounds(config: ConfigDict, has_text: bool) -> bool:
    return unpaired.trains_on_audio(config.unpaired, has_text)


def uses_text(config: ConfigDict, has_sounds: bool) -> bool:
    return bool(config.hybrid.attention) and unpaired.trains_on_text(config.unpaired, has_sounds)


def read_sentences(source: str, config: ConfigDict, vocabulary: Any, findings: Findings) -> list[Utterance]:
    return unpaired.read_text(source, Normalizer(**config.text), vocabulary, config.data.max_unusable, findings)
