"""Scores files of hypotheses, Keel's or another tool's, with no model. For two, it tests whether they really differ.

python -m asr.score --manifest=test.jsonl --hypotheses=heard.jsonl
python -m asr.score --manifest=data/test --hypotheses=baseline.trn --hypotheses=nemo.json
"""

import dataclasses
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from absl import flags
from rich.cells import cell_len

from asr.cli.flags import corpus_options, define_manifest_flags, one_manifest
from asr.text.normalizer import Normalizer
from common.cli import command
from common.io.console import count, log
from common.io.errors import Refusal

if TYPE_CHECKING:
    from asr.metrics.significance import Difference

FLAGS = command.new_flags()
define_manifest_flags(FLAGS, "The corpus that has the references, file or folder. Its audio is not needed.")
flags.DEFINE_multi_string(
    "hypotheses",
    None,
    "JSON lines, a table, Kaldi's `id text`, a .trn, or a folder of .txt. Give it twice to compare two systems.",
    required=True,
    flag_values=FLAGS,
)
flags.DEFINE_integer("commonest", 5, "Show this many errors of each kind.", lower_bound=0, flag_values=FLAGS)
flags.DEFINE_bool("lowercase", True, "Put both sides in lower case.", flag_values=FLAGS)
flags.DEFINE_bool("strip_punctuation", True, "Remove punctuation from both sides.", flag_values=FLAGS)
flags.DEFINE_string("keep", "", "Punctuation that is not removed, such as -%.", flag_values=FLAGS)
_about = "What becomes of markers such as [noise] and <unk>, as in config.text.markers."
flags.DEFINE_enum("markers", "drop", ["drop", "keep", "text"], _about, flag_values=FLAGS)
flags.DEFINE_string("language", "", "tr or az, whose capital I has no dot in lower case.", flag_values=FLAGS)

_FAULTS = {
    "missing": "with no hypothesis, whose words count as deletions",
    "extra": "that the manifest lacks, left out",
    "repeated": "listed again with the same text, counted once",
    "inexact": "whose audio is not quite the manifest's, paired by id or by the end of the path",
    "other_reference": "whose reference in this file is not the manifest's",
}
_MOST_NAMED = 5


def main(_: list[str]) -> command.Outcome:
    from asr.corpus import read_corpus
    from asr.metrics import comparison
    from asr.metrics.hypotheses import ID_FIELDS
    from asr.metrics.systems import RATES, References

    manifest = one_manifest(FLAGS)
    if len(FLAGS.hypotheses) > 2:
        raise Refusal("--hypotheses is given more than twice. Compare two systems at a time.")
    normalize = Normalizer(FLAGS.lowercase, FLAGS.strip_punctuation, FLAGS.keep, FLAGS.language, markers=FLAGS.markers)
    listed = read_corpus(manifest, extra_fields=ID_FIELDS, **corpus_options(FLAGS))
    references = References(manifest, listed, normalize)
    systems = [references.score(Path(file).expanduser()) for file in FLAGS.hypotheses]
    for finding in references.unusable:
        log.warning(_printable(f"{finding} It is left out."))

    data: dict[str, Any] = {
        "normalization": dataclasses.asdict(normalize),
        "unusable": list(map(str, references.unusable)),
        "systems": [
            {
                "file": str(system.file),
                "read_as": system.form,
                **comparison.totals(system.rows),
                "speakers": references.by_speaker(system),
                "commonest": comparison.commonest_errors(system.rows, FLAGS.commonest),
                **{fault: getattr(system.paired, fault) for fault in _FAULTS},
            }
            for system in systems
        ],
    }
    lines = [_describe(normalize)]
    for number, scored in enumerate(data["systems"], start=1):
        _warn(scored)
        lines += ["", f"System {number}: {scored['file']}, read as {scored['read_as']}", *_errors(scored)]
    lines += ["", *_table(data["systems"])]
    if len(systems) == 2:
        differences = {rate: references.compare(systems[0], systems[1], rate) for rate in RATES}
        caveat = _caveat(differences["wer"], references.speakers)
        data["p_value"] = differences["wer"].p_value
        data["difference"] = {rate: difference._asdict() for rate, difference in differences.items()}
        data["caveat"] = caveat
        lines += ["", *(_verdict(rate, difference) for rate, difference in differences.items()), caveat]
    return command.Outcome(data, "\n".join(map(_printable, lines)).rstrip())


def _describe(normalize: Normalizer) -> str:
    case = "in lower case" if normalize.lowercase else "with their case"
    punctuation = "without punctuation" if normalize.strip_punctuation else "with their punctuation"
    if normalize.strip_punctuation and normalize.keep:
        punctuation += f" but for {normalize.keep}"
    markers = ", without markers such as [noise]" if normalize.markers == "drop" else ""
    return f"Both sides are scored {case}, {punctuation}{markers}, and with numbers as written."


def _warn(system: dict[str, Any]) -> None:
    for fault, meaning in _FAULTS.items():
        names = system[fault]
        if names:
            shown = ", ".join(names[:_MOST_NAMED]) + (", ... (--json has all)" if names[_MOST_NAMED:] else "")
            log.warning(_printable(f"{system['file']}: {count(len(names), 'utterance')} {meaning}: {shown}"))
    if not system["wer"]:
        log.warning(_printable(f"{system['file']} has no errors at all. Check that it does not hold the references."))


def _errors(system: dict[str, Any]) -> Iterator[str]:
    if system["missing"]:
        yield f"  {count(len(system['missing']), 'utterance')} {_FAULTS['missing']}"
    for kind, errors in system["commonest"].items():
        words = [" -> ".join(filter(None, [error["reference"], error["hypothesis"]])) for error in errors]
        shown = ", ".join(f"{word} ({error['count']:,})" for word, error in zip(words, errors, strict=True))
        yield f"  {count(system[kind], kind.removesuffix('s'))}: {shown}".removesuffix(": ")


def _table(systems: Sequence[dict[str, Any]]) -> Iterator[str]:
    numbers = [""] if len(systems) == 1 else [" 1", " 2"]
    rows = [["speaker", "utterances", "words", *(f"{rate}{number}" for rate in ("WER", "CER") for number in numbers)]]
    groups = [(name or "unknown", [one["speakers"][name] for one in systems]) for name in systems[0]["speakers"]]
    for name, totals in [*groups, ("all", systems)]:
        rates = [f"{one[rate]:.2%}" for rate in ("wer", "cer") for one in totals]
        rows.append([_printable(name), f"{totals[0]['utterances']:,}", f"{totals[0]['words']:,}", *rates])
    width = max(cell_len(row[0]) for row in rows)
    for name, *cells in rows:
        yield name + " " * (width - cell_len(name)) + "".join(f"{cell:>11}" for cell in cells)


def _verdict(rate: str, difference: "Difference") -> str:
    interval = ""
    if difference.interval:
        interval = " (95% interval {:+.2f} to {:+.2f})".format(*(100 * end for end in difference.interval))
    name = rate.upper()
    return f"{name} 2 - {name} 1: {100 * difference.value:+.2f} points{interval}, p = {difference.p_value:.2g}"


def _caveat(difference: "Difference", speakers: Sequence[str]) -> str:
    """What was resampled, and so what the test can't tell."""
    from asr.metrics.significance import FEWEST_GROUPS

    known = len(set(speakers) - {""})
    if difference.unit == "speaker":
        text = f"The test resamples {count(known, 'speaker')}"
        text += f", and {count(speakers.count(''), 'utterance')} with none." if "" in speakers else "."
    else:
        text = f"The test resamples {count(difference.groups, 'utterance')}. "
        if known:
            text += "They are of one speaker, so it says nothing of others."
        else:
            text += "The manifest names no speakers. If a few gave them all, p is too small."
    if difference.groups < FEWEST_GROUPS:
        text += f" With fewer than {FEWEST_GROUPS}, no difference can reach p < 0.05."
    return text


def _printable(text: str) -> str:
    """A name from a user's file may hold a terminal's control codes."""
    return re.sub("[\x00-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)


if __name__ == "__main__":
    sys.exit(command.run(main, FLAGS, __doc__))
