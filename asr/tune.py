"""Searches a language model's weights on a dev set, and stores the best decoder with the model.

python -m asr.tune --model=runs/ds2 --manifest=dev.jsonl --lm=lm.arpa.gz

`evaluate` and `transcribe` then use it. The emissions are cached, so a second search only decodes.
"""

import dataclasses
import sys

from absl import flags

from asr.cli import search_flags
from asr.cli.flags import corpus_options, define_channel_flag, define_manifest_flags, log_findings, one_manifest
from asr.decoding import options
from common.cli import command
from common.cli.config_flags import define_model_flags, start_hardware
from common.config.editing import parse_as
from common.io.console import log
from common.io.errors import Refusal

FLAGS = command.new_flags()
define_model_flags(FLAGS)
define_manifest_flags(FLAGS, "The dev set, file or folder. Never tune on a test set.")
define_channel_flag(FLAGS)
flags.DEFINE_string(
    "output_dir", "", "Store the decoder here, for --decoder, and not with the model.", flag_values=FLAGS
)
search_flags.define_flags(FLAGS)
for _name, _values in options.GRID.items():
    flags.DEFINE_string(
        f"{_name}_grid", ",".join(map(str, _values)), f"The values of --{_name} to try.", flag_values=FLAGS
    )


def main(_: list[str]) -> command.Outcome:
    manifest = one_manifest(FLAGS)
    changes = search_flags.given(FLAGS)
    from asr.decoding import Greedy, stored
    from asr.decoding.beam import BeamDecoder
    from asr.inference import lm_tuning
    from asr.inference.recognizer import Recognizer
    from asr.pretrained.sources import model_folder
    from common.io import storage

    grid = {name: parse_as(getattr(FLAGS, f"{name}_grid"), (0.0,), f"--{name}_grid") for name in options.WEIGHTS}
    recognizer = Recognizer(FLAGS.model, start_hardware(FLAGS), FLAGS.decoder, **changes)
    decoder = recognizer.decoder
    if not (isinstance(decoder, BeamDecoder) and decoder.options.lm):
        raise Refusal("there is no language model to tune. Name one with --lm, or build one with `python -m asr.lm`.")
    for name in options.WEIGHTS:
        if name in changes or not grid[name]:  # A weight that is given stays as it is.
            grid[name] = (vars(decoder.options)[name],)
        for value in grid[name]:
            decoder.weighted(**{name: value})  # It refuses a bad one.
    home = model_folder(FLAGS.model)
    folder = storage.open_path(FLAGS.output_dir) if FLAGS.output_dir else home and home / stored.FOLDER
    if folder:
        stored.claim(folder)
    else:
        log.warning("a model on the hub has no folder to store a decoder in. To keep the result, add --output_dir.")

    utterances, findings = recognizer.references(manifest, **corpus_options(FLAGS))
    log_findings(findings)
    heard = lm_tuning.listen(recognizer, utterances)
    greedy = lm_tuning.rates(Greedy(recognizer.vocabulary, recognizer.normalize), heard)
    decoder, trials = lm_tuning.tune(decoder, heard, grid)
    best = trials[0]
    lines = ["lm_weight  word_bonus  unknown_penalty      WER      CER"]
    lines += ["{:9g} {:11g} {:16g} {:8.2%} {:8.2%}".format(*trial.values()) for trial in trials[:10]]
    lines.append(f"Best of {len(trials)}: WER {best['wer']:.2%}, against {greedy['wer']:.2%} greedily.")
    if best["wer"] > greedy["wer"]:
        log.warning("the language model only does harm on this set. Use --decoder=greedy, or one of text more like it.")
    if recognizer.config.hybrid.attention:
        log.warning(stored.REPLACES_JOINT)
    if folder:
        stored.write_search(folder, decoder.options, {"tuned_on": manifest, "wer": best["wer"], "cer": best["cer"]})
        advice = f"Use it with --decoder={folder}" if FLAGS.output_dir else "It is now the model's decoder."
        lines.append(f"Stored in {folder}. {advice}")
    data = {**dataclasses.asdict(decoder.options), **best, "greedy": greedy, "trials": trials}
    return command.Outcome(data | {"stored": folder and str(folder)}, "\n".join(lines))


if __name__ == "__main__":
    sys.exit(command.run(main, FLAGS, __doc__))
