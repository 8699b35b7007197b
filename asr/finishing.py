"""The decoder that a recipe asks for: checked before the first step, then tuned and stored after the last."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import Any

from ml_collections import ConfigDict

from asr import tuning
from asr.corpus import Utterance
from asr.decoding import stored
from asr.decoding.arpa import encode_arpa
from asr.decoding.beam import BeamDecoder
from asr.decoding.kneser_ney import estimate
from asr.decoding.options import LM_WORDS, Search
from asr.recognizer import Recognizer
from asr.text import Normalizer, split_words
from asr.vocabulary import Vocabulary
from common import cluster, storage
from common.command import Outcome
from common.console import count, log
from common.devices import Hardware
from common.files import cache_dir

TRANSCRIPTS = "transcripts"
_MOST_SECONDS = 1800  # Of dev audio to tune on.


class RecipeDecoder:
    def __init__(
        self, config: ConfigDict, texts: Iterable[str], dev: Sequence[Utterance], vocabulary: Vocabulary
    ) -> None:
        """`texts` are those of training alone, so that a dev score owes nothing to its own transcripts."""
        self._config, self._dev = config, dev[:: int(sum(one.duration for one in dev) // _MOST_SECONDS) + 1]
        if not cluster.is_leader():
            return
        fields, lm = config.decoder, config.decoder.lm
        if lm == TRANSCRIPTS:
            data = encode_arpa(estimate(map(split_words, filter(None, texts)), fields.order), gzipped=True)
            storage.write_file(lm := cache_dir("decoders") / f"{hashlib.sha256(data).hexdigest()[:12]}.arpa.gz", data)
        weights = {name: fields[name] for name in ("beam", "lm_weight", "word_bonus")}
        self._decoder = BeamDecoder(
            vocabulary, Normalizer(**config.text), Search(str(lm), LM_WORDS * fields.lexicon, **weights)
        )

    def store(self, hardware: Hardware) -> Outcome:
        return Outcome(*cluster.from_leader(lambda: self._store(hardware)))

    def _store(self, hardware: Hardware) -> tuple[dict[str, Any], str]:
        folder = storage.open_path(self._config.workdir) / stored.FOLDER
        if "tuned_on" in (stored.read_notes(folder) or {}):
            return {}, f"The decoder that asr.tune stored stays. For the recipe's, remove {folder} and run this again."
        decoder, recognizer = self._decoder, Recognizer(self._config.workdir, hardware, "greedy")
        heard = tuning.listen(recognizer, self._dev)
        if self._config.decoder.tune:
            log.info("Tuning the decoder on the dev set.")
            decoder, _ = tuning.tune(decoder, heard)
        rates, greedy = (tuning.rates(one, heard) for one in (decoder, recognizer.decoder))
        stored.write_search(folder, decoder.options, rates)
        if rates["wer"] > greedy["wer"]:
            log.warning(f"the language model does harm on the dev set. Remove {folder}, or use --decoder=greedy.")
        if self._config.hybrid.attention:
            log.warning(stored.REPLACES_JOINT)
        text = f"With its stored language model: WER {rates['wer']:.2%}, against {greedy['wer']:.2%} greedily"
        return {"decoder": rates}, f"{text}, on {count(len(heard), 'dev utterance')}"
