"""What `transcribe` and `align` share: their output flags, and going through the files."""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from absl import flags

from asr.inference.transcripts import FORMATS, Transcript
from common.cli import command, launch
from common.io.console import Progress
from common.io.errors import BadFile, Refusal
from common.io.files import claim_outputs, writing_in


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_enum("format", "text", list(FORMATS), "All but text have the words' times.", flag_values=values)
    flags.DEFINE_string("output_dir", "", "Write a file here for each input, under its stem.", flag_values=values)


class Outputs:
    """Making one refuses any output that can't be written, before the model is run."""

    def __init__(self, values: flags.FlagValues, files: Sequence[str]) -> None:
        self._files = files
        self._format = values.format
        self._folder = Path(values.output_dir).expanduser() if values.output_dir else None
        self._prints_subtitles = self._format in ("srt", "vtt") and not self._folder
        if self._prints_subtitles and len(files) > 1:
            raise Refusal(f"--format={self._format} makes a file for each input. Name a folder with --output_dir.")
        if self._folder:
            claim_outputs([self._folder], files, FORMATS[self._format][0], "--output_dir")
            if self._format == "text":
                _spare_transcripts(self._folder, files)

    def each(
        self,
        hear: Callable[[int], Transcript],
        show: Callable[[str, Transcript], str],
        as_text: Callable[[Transcript], str] = FORMATS["text"][1],
        facts: Mapping[str, Any] = {},
    ) -> command.Outcome:
        """`hear(n)` is file n's transcript, and `show(file, transcript)` what is printed of it."""
        suffix, render = FORMATS[self._format]
        if self._format == "text":
            render = as_text
        results = []
        lines = []
        faults = []
        with Progress("file", len(self._files)) as progress:
            for number, file in enumerate(self._files):
                try:
                    transcript = hear(number)
                except BadFile as fault:
                    results.append({"file": file, "text": "", "error": fault.reason})
                    faults.append(fault)
                    continue
                finally:
                    progress.advance()
                result = {"file": file, **transcript.to_json()}
                if self._folder:
                    output = self._folder / f"{Path(file).stem}{suffix}"
                    with writing_in(self._folder, "--output_dir"):
                        output.write_text(render(transcript), "utf-8")
                    result["output"] = str(output)
                results.append(result)
                lines.append(render(transcript) if self._prints_subtitles else show(file, transcript))
        outcome = launch.each_file({"results": results, **facts}, lines, faults)
        if self._format == "json" and not self._folder:
            return outcome._replace(text=json.dumps(outcome.data))
        return outcome


def _spare_transcripts(folder: Path, files: Sequence[str]) -> None:
    for file in map(Path, files):
        text = file.with_suffix(".txt")
        if file.parent.resolve() == folder.resolve() and text.exists():
            raise Refusal(
                f"the result would overwrite {text}, which may be its transcript. Choose another --output_dir."
            )
