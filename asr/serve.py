"""Serves a speech model: OpenAI's transcription API, a WebSocket for live audio, and a page to try both.

python -m asr.serve --model=runs/conformer
curl -F file=@one.wav http://127.0.0.1:8000/v1/audio/transcriptions
"""

import contextlib
import os
import sys

from absl import flags

from asr.cli import search_flags
from asr.serving.limits import ABOUT, Limits
from common.cli import command
from common.cli.config_flags import define_model_flags, start_hardware
from common.hardware import allocator
from common.io.console import count
from common.io.errors import Refusal, require_extra

KEY_VARIABLE = "KEEL_API_KEY"

FLAGS = command.new_flags()
define_model_flags(FLAGS)
flags.DEFINE_string("host", "127.0.0.1", "The address to listen on. 0.0.0.0 is all of them.", flag_values=FLAGS)
flags.DEFINE_integer("port", 8000, "The port to listen on. 0 takes a free one.", 0, 65535, flag_values=FLAGS)
flags.DEFINE_integer(
    "paddle_port", None, "Also speak the TCP protocol of Paddle's demo server, as on 8086.", 0, 65535, flag_values=FLAGS
)
flags.DEFINE_string(
    "api_key", None, f"Clients must give this key. `ps` shows a flag, so prefer ${KEY_VARIABLE}.", flag_values=FLAGS
)
flags.DEFINE_list("allowed_hosts", "", "More names by which clients may address this server.", flag_values=FLAGS)
flags.DEFINE_integer("chunk_ms", None, "The chunk size of streams. By default the model's.", 1, flag_values=FLAGS)
for name, default in Limits._field_defaults.items():
    define = flags.DEFINE_integer if isinstance(default, int) else flags.DEFINE_float
    define(name, default, ABOUT[name], flag_values=FLAGS)
search_flags.define_flags(FLAGS)


def main(_: list[str]) -> command.Outcome:
    for module in "fastapi", "uvicorn", "python_multipart", "websockets":
        require_extra(module, "serve", "serving")
    limits = Limits(**{name: getattr(FLAGS, name) for name in Limits._fields}).checked()

    from asr.serving import process
    from asr.serving.access import Access

    access = Access(_api_key(), [FLAGS.host, *FLAGS.allowed_hosts])
    with process.exiting_on_sigterm(), contextlib.ExitStack() as stack:
        # The ports come first, so that one in use is refused before the model is read.
        http = stack.enter_context(process.listen(FLAGS.host, FLAGS.port, "--port"))
        paddle = None
        if FLAGS.paddle_port is not None:
            paddle = stack.enter_context(process.listen(FLAGS.host, FLAGS.paddle_port, "--paddle_port"))
        access.warn_if_open(http)
        allocator.share_one_heap()

        from asr.inference.recognizer import Recognizer
        from asr.serving.server import Server
        from asr.serving.service import Service

        recognizer = Recognizer(FLAGS.model, start_hardware(FLAGS), FLAGS.decoder, **search_flags.given(FLAGS))
        service = stack.enter_context(contextlib.closing(Service(recognizer, limits, access, FLAGS.chunk_ms)))
        Server(service, http, paddle).run()
    answered = service.answered
    return command.Outcome({"answered": answered}, f"Stopped, after {count(answered, 'transcription')}.")


def _api_key() -> str | None:
    key = os.environ.get(KEY_VARIABLE) if FLAGS.api_key is None else FLAGS.api_key
    # An empty key is most likely a shell variable that was never set, and must not open the server.
    if key is not None and not (key and all("!" <= letter <= "~" for letter in key)):
        source = f"${KEY_VARIABLE}" if FLAGS.api_key is None else "--api_key"
        raise Refusal(f"{source} is empty, or has spaces or other than ASCII. Make one with: openssl rand -hex 24")
    return key


if __name__ == "__main__":
    sys.exit(command.run(main, FLAGS, __doc__))
