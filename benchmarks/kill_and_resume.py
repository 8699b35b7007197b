"""Kills a training command once, runs it again, and compares its end with an unbroken run's."""

import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

STEPS = 20
_CHECKPOINT_EVERY = 4
_POLL_SECONDS = 0.01


def kill_and_resume(module: str, platform: str, flags: Sequence[str]) -> dict[str, Any]:
    """`module` is a training command, and `flags` are more flags for it. The kill is a SIGKILL."""
    command = [sys.executable, "-m", module, f"--platform={platform}", "--devices=0", "--config.deterministic"]
    command += [f"--total_step={STEPS}", f"--config.checkpoint_every={_CHECKPOINT_EVERY}", *flags]
    with tempfile.TemporaryDirectory() as folder:
        broken = Path(folder) / "broken"
        unbroken = Path(folder) / "unbroken"
        resumed_from = _kill_after_a_checkpoint([*command, f"--workdir={broken}"], broken)
        for workdir in broken, unbroken:
            subprocess.run([*command, f"--workdir={workdir}"], check=True)
        resumed = _last_arrays(broken)
        expected = _last_arrays(unbroken)
    different = [name for name in expected if resumed[name].tobytes() != expected[name].tobytes()]
    gaps = [float(np.abs(resumed[name] - expected[name]).max()) for name in different]
    return {
        "resumed_from": resumed_from,
        "steps": STEPS,
        "identical": not different,
        "arrays": len(expected),
        "different_arrays": len(different),
        "largest_difference": max(gaps, default=0.0),
    }


def _kill_after_a_checkpoint(command: Sequence[str], workdir: Path) -> int:
    """Returns the last step that was saved."""
    with subprocess.Popen(command) as job:
        while job.poll() is None and not _saved_step(workdir):
            time.sleep(_POLL_SECONDS)
        job.kill()
    saved = _saved_step(workdir)
    if job.returncode != -signal.SIGKILL or not 0 < saved < STEPS:
        raise RuntimeError(f"training ended before the kill, with status {job.returncode} and step {saved} saved.")
    return saved


def _saved_step(workdir: Path) -> int:
    names = [path.name for path in workdir.glob("checkpoints/*")]
    return max((int(name) for name in names if name.isdecimal()), default=0)


def _last_arrays(workdir: Path) -> dict[str, np.ndarray]:
    from common.runs.checkpoint import Checkpoints

    items = Checkpoints(workdir).read(STEPS, ["weights", "optimizer"]).items
    return {f"{item}.{name}": array for item, arrays in items.items() for name, array in arrays.items()}
