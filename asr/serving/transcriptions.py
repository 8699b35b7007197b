"""POST /v1/audio/transcriptions, as OpenAI's API has it."""

import math
import statistics
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from fastapi import Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse
from starlette.datastructures import FormData, UploadFile
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive

from asr.decoding.alignment import Word
from asr.inference import transcripts
from asr.serving.limits import Limits, Patience, Rejected
from asr.serving.service import Service
from asr.serving.uploads import Heard
from asr.text.normalizer import is_unspaced, join_words
from asr.text.vocabulary import Vocabulary

FORMATS = "json", "text", "srt", "vtt", "verbose_json"
GRANULARITIES = "word", "segment"

_MOST_FIELDS = 64
_FIELD_BYTES = 2**16
_LEAST_CONFIDENCE = 1e-4  # Any less is rounded to 0, which has no logarithm.


class Options(NamedTuple):
    format: str
    granularities: list[str]
    language: str


async def transcribe(service: Service, request: Request) -> Response:
    # All that can be refused without the body is, so that a client doesn't send it in vain.
    service.check_ready()
    service.limits.check_size(int(request.headers.get("content-length", 0)))
    service.queue.check()
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise Rejected(400, "invalid_value", "Send the audio as the field `file` of a multipart/form-data request.")

    limited = Request(request.scope, _within_limits(request.receive, service.limits))
    async with limited.form(max_files=1, max_fields=_MOST_FIELDS, max_part_size=_FIELD_BYTES) as form:
        file = form.get("file")
        if not isinstance(file, UploadFile):
            raise Rejected(400, "missing_required_parameter", "Attach the audio as a file named `file`.", "file")
        options = _options(form)
        heard = await service.transcribe(file.file, request.receive)  # After the body, only a disconnection can come.
    if heard is None:
        raise ClientDisconnect
    return _response(heard, options, service.recognizer.vocabulary)


def _within_limits(receive: Receive, limits: Limits) -> Receive:
    """Counts and times the body as it arrives, since a chunked one states no length."""
    patience = Patience(limits.idle_seconds)
    size = 0

    async def limited() -> Message:
        nonlocal size
        async with patience.waiting():
            message = await receive()
        body = message.get("body", b"")
        patience.received(len(body))
        size += len(body)
        limits.check_size(size)
        return message

    return limited


def _options(form: FormData) -> Options:
    """Fields such as `model`, `prompt` and `temperature` have no meaning for this model, and are let by."""
    kind = str(form.get("response_format") or "json")
    _check_choice("response_format", kind, FORMATS)
    field = "timestamp_granularities"
    granularities = list(map(str, form.getlist(f"{field}[]") + form.getlist(field)))
    for granularity in granularities:
        _check_choice(field, granularity, GRANULARITIES)
    if "word" in granularities and kind != "verbose_json":
        raise Rejected(400, "invalid_value", "Word times need response_format=verbose_json.", field)
    if str(form.get("stream")).lower() in ("true", "1"):
        message = "A file's text comes whole. Leave out `stream`, or send live audio to the WebSocket /v1/stream."
        raise Rejected(400, "unsupported_value", message, "stream")
    return Options(kind, granularities or ["segment"], str(form.get("language") or "unknown"))


def _check_choice(field: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise Rejected(
            400, "invalid_value", f"{field} can't be {value!r:.60}. Choose from: {', '.join(choices)}.", field
        )


def _response(heard: Heard, options: Options, vocabulary: Vocabulary) -> Response:
    transcript = heard.transcript
    if not options.format.endswith("json"):
        _, render = transcripts.FORMATS[options.format]
        return PlainTextResponse(render(transcript))
    body: dict[str, Any] = {"text": transcript.text, "usage": {"type": "duration", "seconds": math.ceil(heard.seconds)}}
    if options.format == "verbose_json":
        body = {"task": "transcribe", "language": options.language, "duration": round(heard.seconds, 3), **body}
        if "word" in options.granularities:
            body["words"] = [{"word": word.word, "start": word.start, "end": word.end} for word in transcript.words]
        if "segment" in options.granularities:
            cues = transcripts.cues_of(transcript.words)
            body["segments"] = [_segment(number, cue, vocabulary) for number, cue in enumerate(cues)]
    return JSONResponse(body)


def _segment(number: int, words: Sequence[Word], vocabulary: Vocabulary) -> dict[str, Any]:
    """A subtitle's cue, with the fields that clients of Whisper expect."""
    text = join_words(word.word for word in words)
    log_confidences = [math.log(max(word.confidence, _LEAST_CONFIDENCE)) for word in words]
    return {
        "id": number,
        "seek": 0,
        "start": words[0].start,
        "end": words[-1].end,
        "text": text if is_unspaced(text[0]) else f" {text}",  # Clients join segments with nothing between them.
        "tokens": vocabulary.encode(text),
        "temperature": 0.0,
        "avg_logprob": round(statistics.fmean(log_confidences), 4),
        "compression_ratio": round(len(text.encode()) / len(zlib.compress(text.encode())), 4),
        "no_speech_prob": 0.0,
    }
