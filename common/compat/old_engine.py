"""The engine's released signatures that have changed."""

from collections.abc import Mapping
from typing import Any

from common.config import trust
from common.data.findings import Findings
from common.data.outages import BrokenFiles
from common.training import health

CLASS_FIELDS = "name", "backbone"


def refuse_bundled_code(folder: Any, model: Mapping[str, Any]) -> None:
    trust.admit_classes(folder, {"model": model})


class Health(health.Health, BrokenFiles):
    def __init__(self, findings: Findings, max_unusable: float, max_skipped_steps: int) -> None:
        health.Health.__init__(self, max_skipped_steps)
        BrokenFiles.__init__(self, findings, max_unusable)
