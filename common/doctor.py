"""Says what this machine can train on, and why not on a GPU or TPU if it can't.

    python -m common.doctor

With --platform, it exits with status 2 where training with that flag would refuse.
"""

import platform
import sys
from typing import Any

from absl import flags

from common.cli import command
from common.cluster import schedulers
from common.hardware import accelerators
from common.hardware.capacity import format_size, host_room
from common.io.errors import DONE, REFUSED, Refusal

FLAGS = command.new_flags()
flags.DEFINE_string("platform", None, "Try this one: auto, cpu, gpu or tpu.", flag_values=FLAGS)


def main(_: list[str]) -> command.Outcome:
    from common.hardware import devices

    machine = accelerators.inspect()
    host = host_room()
    member = schedulers.detect()
    report: dict[str, Any] = {
        "versions": {"python": platform.python_version(), **machine.packages},
        "host_memory": {"available": host.size, "set_by": host.source},
        "cluster": member._asdict() if member else None,
        "gpus": [gpu._asdict() for gpu in machine.gpus],
        "gpu_faults": [fault._asdict() for fault in machine.gpu_faults()],
        "tpu_faults": [fault._asdict() for fault in machine.tpu_faults()],
    }
    lines = [
        "Versions: " + ", ".join(f"{name} {version}" for name, version in report["versions"].items()),
        f"Host memory: {host}",
        f"Cluster: {member}, meeting at {member.address or '--coordinator_address'}" if member else "Cluster: none",
        *(f"GPU {number}: {gpu.name}, driver {gpu.driver}" for number, gpu in enumerate(machine.gpus)),
    ]
    for name, faults in ("GPU", machine.gpu_faults()), ("TPU", machine.tpu_faults()):
        if faults:
            lines.append(f"No {name} can be used:")
            lines += [f"  {fault}" for fault in faults]

    try:
        hardware = devices.start(FLAGS.platform or "auto")
    except Refusal as refusal:
        report |= {"platform": None, "devices": [], "refusal": str(refusal)}
        lines.append(f"Training would refuse: {refusal}")
        return command.Outcome(report, "\n".join(lines), REFUSED if FLAGS.platform else DONE)
    report["platform"] = hardware.devices[0].platform
    report["devices"] = [
        {"id": device.id, "kind": device.device_kind, "memory": (device.memory_stats() or {}).get("bytes_limit")}
        for device in hardware.devices
    ]
    lines.append(f"Training would use {hardware._replace(reason='')}:")
    for number, device in enumerate(report["devices"]):
        memory = format_size(device["memory"]) if device["memory"] else "the host's memory"
        lines.append(f"  {number}: {device['kind']}, with {memory}")
    return command.Outcome(report, "\n".join(lines))


if __name__ == "__main__":
    sys.exit(command.run(main, FLAGS, __doc__))
