"""The sizes of arrays, batches and compiled steps, in bytes."""

import math
from collections.abc import Sequence
from typing import Any

import jax

from common.data.plans import Plan


def step_bytes(compiled: Any) -> int:
    """The peak memory of a compiled step on each device, by the compiler's own figures. 0 if it gives none."""
    sizes = compiled.memory_analysis()
    if sizes is None:
        return 0
    kept = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return kept + sizes.temp_size_in_bytes


def tree_bytes(tree: Any) -> int:
    """The size of a pytree of arrays, or of their shapes and dtypes."""
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def part_bytes(plan: Plan, parts: int) -> int:
    """The size of one part of a batch that is split into `parts`, as over devices and micro-batches."""
    return -(-plan.rows // parts) * tree_bytes(plan.blank)


def largest_plans(plans: Sequence[Plan], parts: int) -> list[Plan]:
    """The batch with the most data in a part, and the one with the largest example, if that is another shape."""
    fullest = max(plans, key=lambda plan: (part_bytes(plan, parts), tree_bytes(plan.blank)))
    longest = max(plans, key=lambda plan: (tree_bytes(plan.blank), plan.rows))
    if tree_bytes(longest.blank) == tree_bytes(fullest.blank):
        return [fullest]
    return [fullest, longest]
