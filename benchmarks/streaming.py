"""Measures streaming: one stream's speed, many streams' delays in real time, and an hour's memory and cost.

    python -m benchmarks.streaming --model=runs/conformer_an4-streaming --manifest=an4/etc/an4_test.fileids
    PYTHONPATH=.compilers/cuda python -m benchmarks.streaming --target=h100 --recipe=configs/conformer.py:streaming

The audio is the corpus's clips, end to end and over again. With --target it only compiles each recipe's step.
"""

import functools
import sys
import time
from typing import TYPE_CHECKING, Any

import numpy as np
import psutil
from absl import flags

from common.cli import command
from common.config.recipes import load_recipe
from common.hardware import deviceless, hlo
from common.hardware.targets import Gpu, parse_target
from common.io.console import log
from common.io.errors import Refusal

if TYPE_CHECKING:
    from asr.inference.recognizer import Recognizer

FLAGS = command.new_flags()
flags.DEFINE_string("model", None, "A streaming model.", flag_values=FLAGS)
flags.DEFINE_string("manifest", None, "The corpus whose audio is played.", flag_values=FLAGS)
flags.DEFINE_integer("chunk_ms", 640, "The chunk size.", flag_values=FLAGS)
flags.DEFINE_integer("streams", 16, "How many play at once.", lower_bound=1, flag_values=FLAGS)
flags.DEFINE_float("seconds", 30, "How long those play, in real time.", lower_bound=2, flag_values=FLAGS)
flags.DEFINE_float("minutes", 60, "The long stream's audio, which runs at full speed.", 0.5, flag_values=FLAGS)
flags.DEFINE_string("target", None, "Compile for this machine, as h100 or v5ex4.", flag_values=FLAGS)
flags.DEFINE_multi_string("recipe", [], "With --target, a streaming recipe.", flag_values=FLAGS)

_PACKET_SECONDS = 0.02  # What a client sends at a time.
_SYMBOLS = 128  # Of a model that is only compiled.


def long_stream(model: "Recognizer", audio: np.ndarray) -> dict[str, float]:
    """One stream alone, fed a packet at a time. The start is the second tenth of it, and the end is the last."""
    stream = model.stream(FLAGS.chunk_ms)
    packet = round(_PACKET_SECONDS * stream.sample_rate)
    chunks = int(FLAGS.minutes * 60_000 / FLAGS.chunk_ms)
    seconds = np.zeros(chunks)
    memory = np.zeros(chunks)
    process = psutil.Process()
    sent = 0
    words = 0
    for chunk in range(chunks):
        heard = stream.seconds_heard
        began = time.perf_counter()
        while stream.seconds_heard == heard:
            stream.feed(_looped(audio, sent, packet))
            sent += packet
        words += sum(len(utterance.words) for utterance in stream.take_utterances())
        seconds[chunk] = time.perf_counter() - began
        memory[chunk] = process.memory_info().rss
    tenth = max(chunks // 10, 1)
    return {
        "minutes": stream.seconds_heard / 60,
        "words": words,
        "real_time_factor": seconds.sum() / stream.seconds_heard,
        "chunk_seconds_at_start": np.median(seconds[tenth : 2 * tenth]),
        "chunk_seconds_at_end": np.median(seconds[-tenth:]),
        "bytes_at_start": memory[tenth : 2 * tenth].max(),
        "bytes_at_end": memory[-tenth:].max(),
    }


def live_streams(model: "Recognizer", audio: np.ndarray, in_step: bool) -> dict[str, float]:
    """Streams whose audio comes by the clock. They start together if `in_step`, and else spread over one chunk.

    A chunk's wait runs from when its last sample was spoken until its text is there. A word's delay is as
    `asr.evaluate` defines it, but by the clock, and so with that wait.
    """
    from asr.inference.streaming import advance
    from asr.inference.streaming.delays import Delays

    streams = [model.stream(FLAGS.chunk_ms) for _ in range(FLAGS.streams)]
    rate = model.frontend.sample_rate
    spread = 0 if in_step else FLAGS.chunk_ms / 1000
    starts = time.perf_counter() + spread * np.arange(len(streams)) / len(streams)
    places = len(audio) * np.arange(len(streams)) // len(streams)
    sent = [0] * len(streams)
    followers = [Delays() for _ in streams]
    waits = []
    busy = 0.0
    last_packet = round(FLAGS.seconds / _PACKET_SECONDS)
    playing = list(range(len(streams)))
    while playing or any(stream.ready for stream in streams):
        began = time.perf_counter()
        for number in list(playing):
            packets = int(np.clip((began - starts[number]) / _PACKET_SECONDS, 0, last_packet))
            spoken = packets * round(_PACKET_SECONDS * rate)
            streams[number].push(_looped(audio, places[number] + sent[number], spoken - sent[number]))
            sent[number] = spoken
            if packets == last_packet:
                streams[number].close()
                playing.remove(number)
        ready = [number for number, stream in enumerate(streams) if stream.ready]
        advance(streams)
        now = time.perf_counter()
        busy += now - began
        for number in ready:
            stream = streams[number]
            waits.append(now - starts[number] - stream.seconds_heard)
            followers[number].observe(stream.take_utterances(), stream.partial, now - starts[number])
        if not ready:
            time.sleep(0.002)
    delays = [word["delay"] for follower in followers for word in follower.words]
    return {
        "busy_share": busy / (time.perf_counter() - starts[0]),
        "longest_wait": max(waits),
        "words": len(delays),
        **_quantiles("wait", waits),
        **_quantiles("delay", delays),
    }


def compile_steps(name: str, recipes: list[str]) -> list[dict[str, Any]]:
    """Each recipe's streaming step, for one device of the target."""
    target = parse_target(name)
    results = []
    with deviceless.cpu_only(target):
        import jax

        from asr.inference.recognizer import restore
        from asr.inference.streaming import steps
        from common.hardware.devices import choose_numerics, set_gpu_compiler_flags
        from common.runs.stored import StoredModel
        from common.training.memory import step_bytes

        is_gpu = isinstance(target.chip, Gpu)
        if is_gpu:
            set_gpu_compiler_flags(deterministic=False)
        device = deviceless.devices_of(target)[0]
        placement = jax.sharding.SingleDeviceSharding(device)
        rows = steps.ACCELERATOR_ROWS
        for recipe in recipes:
            config = load_recipe(recipe)
            frontend, network = restore(StoredModel(recipe, config, {"symbols": range(_SYMBOLS)}, {}))
            encoder: Any = network.bind(network.shapes)
            chunk = round(FLAGS.chunk_ms / config.features.hop_ms / encoder.subsampling) * encoder.subsampling
            frames = chunk + sum(encoder.context)
            cache = jax.ShapeDtypeStruct((steps.cache_size(encoder),), np.float32)
            features = jax.ShapeDtypeStruct((rows, frames, frontend.bins), np.float32)
            mask = jax.ShapeDtypeStruct((rows, frames), bool)
            step = functools.partial(steps.step, network, choose_numerics([device], config.precision).dtype)
            placed = jax.jit(step, in_shardings=placement, out_shardings=placement)
            compiled = placed.lower(network.shapes, features, mask, [cache] * rows).compile()
            result = {"recipe": recipe, "rows": rows, "cache_bytes": 4 * cache.size, "peak_bytes": step_bytes(compiled)}
            if is_gpu:
                result["launches"] = hlo.launches(compiled.as_text() or "")
            results.append(result)
    return results


def _looped(audio: np.ndarray, start: int, count: int) -> np.ndarray:
    return audio[np.arange(start, start + count) % len(audio)]


def _quantiles(name: str, seconds: list[float]) -> dict[str, float]:
    median, p95 = np.quantile(seconds or [np.nan], [0.5, 0.95])
    return {f"{name}_median": median, f"{name}_p95": p95}


def _live_line(how: str, live: dict[str, float]) -> str:
    ms = {name: f"{1000 * value:.0f}" for name, value in live.items()}
    return (
        f"{FLAGS.streams} streams, {how}: busy {live['busy_share']:.0%} of the time. A chunk waits "
        f"{ms['wait_median']} ms at the median, {ms['wait_p95']} at the 95th percentile and {ms['longest_wait']} at "
        f"most. The delay of {live['words']} words is {ms['delay_median']} and {ms['delay_p95']} ms."
    )


def main(_: list[str]) -> command.Outcome:
    if FLAGS.target and FLAGS.recipe:
        results = compile_steps(FLAGS.target, FLAGS.recipe)
        lines = [", ".join(f"{name} {value}" for name, value in result.items()) for result in results]
        return command.Outcome({"target": FLAGS.target, "steps": results}, "\n".join(lines))
    if FLAGS.target or not (FLAGS.model and FLAGS.manifest):
        raise Refusal("give --model and --manifest, or else --target and --recipe.")
    from asr.inference.recognizer import Recognizer
    from asr.inference.streaming import warm_up
    from common.hardware import devices

    model = Recognizer(FLAGS.model, devices.start())
    warm_up(model, FLAGS.chunk_ms, FLAGS.streams)
    utterances, _findings = model.references(FLAGS.manifest)
    audio = np.concatenate([one.read(model.frontend.sample_rate) for one in utterances if not one.fault])
    log.info(f"Decoder: {model.decoder}")

    one = long_stream(model, audio)
    spread = live_streams(model, audio, in_step=False)
    in_step = live_streams(model, audio, in_step=True)
    lines = [
        f"One stream of {one['minutes']:.0f} min and {one['words']:,} words: "
        f"{one['real_time_factor']:.3f} of real time.",
        f"A chunk takes {1000 * one['chunk_seconds_at_start']:.1f} ms at its start, and "
        f"{1000 * one['chunk_seconds_at_end']:.1f} ms at its end. "
        f"The process has {one['bytes_at_start'] / 1e6:.1f} MB, and then {one['bytes_at_end'] / 1e6:.1f} MB.",
        _live_line("spread out", spread),
        _live_line("in step", in_step),
    ]
    return command.Outcome({"one": one, "spread": spread, "in_step": in_step}, "\n".join(lines))


if __name__ == "__main__":
    sys.exit(command.run(main, FLAGS, __doc__))
