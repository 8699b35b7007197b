"""Ranks images by the model's doubt, to say which to label next."""

import csv
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from segmentation.inference.formats.folder import OutputFolder

RANKING = "doubt.csv"


def write_ranking(folder: OutputFolder, results: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Returns the results that have a `doubt`, the most doubted first."""
    ranked = sorted((result for result in results if "doubt" in result), key=lambda result: -result["doubt"])
    with (
        folder.writing(RANKING) as draft,
        draft.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file,
    ):
        table = csv.writer(file)
        table.writerow(["file", "doubt"])
        # A spreadsheet takes no absolute path for a formula.
        table.writerows([Path(one["file"]).expanduser().absolute(), f"{one['doubt']:.6f}"] for one in ranked)
    return ranked
