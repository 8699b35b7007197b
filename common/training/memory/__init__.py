"""Sizes the compiled steps before the first is taken, and makes them fit or says what would."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from ml_collections import ConfigDict

from common import cluster
from common.data import workers
from common.data.batches import Batch, blank_batch
from common.data.plans import Plan, Row, Sizing, shape_of
from common.hardware import allocator, sharding
from common.hardware.capacity import Room, format_size, host_room, parse_size
from common.hardware.compiling import compile_or_refuse
from common.hardware.devices import Hardware
from common.io.console import Progress, count, log
from common.io.errors import Refusal, is_out_of_memory
from common.runs.state import State
from common.task import Task

HEADROOM = 0.9  # Of the memory that is measured: allocators fragment, and later shapes must be compiled.
_AIM = 0.9  # Of the room, when guessing a size that will fit.
_RETREAT = 0.7  # Of a need that proved too much.


class MemoryPlan(NamedTuple):
    remat: bool
    micro_batches: int
    eval_share: float = 1.0  # Of the task's usual evaluation batch.


class Fit(NamedTuple):
    plan: MemoryPlan
    need: int  # Bytes on each device, for the largest training or evaluation batch.
    room: Room
    training_need: int
    workers: int  # For the loader.
    peak: int = 0  # The compiler's own figure for the largest step, without what lies beside it.

    def __str__(self) -> str:
        return f"about {format_size(self.need)} a device, of {self.room}"

    @property
    def has_plenty(self) -> bool:
        return 3 * self.need < self.room.size

    def to_json(self) -> dict[str, Any]:
        return self.plan._asdict() | {"need": self.need, "available": self.room.size}

    @contextlib.contextmanager
    def explaining(self, sizing: Sizing) -> Iterator[None]:
        """Turns memory that runs out all the same into a refusal."""
        try:
            yield
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            limit, smaller = format_size(_RETREAT * self.need).replace(" ", ""), sizing.shrink(sizing.largest, _RETREAT)
            raise Refusal(
                f"memory ran out, though a step was sized at {self}. Saved checkpoints are intact.\n"
                f"  Something else may be using it. Free that, or run again with --memory_limit={limit}; "
                f"a new run could also use {sizing.flag(smaller)}."
            ) from error


def step_bytes(compiled: Any) -> int:
    """On each device. 0 where the compiler doesn't say."""
    sizes = compiled.memory_analysis()
    if sizes is None:
        return 0
    kept = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return kept + sizes.temp_size_in_bytes


def tree_bytes(tree: Any) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


class Planner:
    """Every process runs it, on the same numbers, and so reaches the same plan."""

    def __init__(
        self, task: Task, config: ConfigDict, hardware: Hardware, state: State, elsewhere: Room | None = None
    ) -> None:
        """`state` gives only shapes. It refuses here what needs no compiling to refuse.

        `elsewhere` is the room on a device of another machine. Nothing is then measured or allocated on this one.
        """
        self._elsewhere = elsewhere
        self._peaks: dict[int, int] = {}  # For each need that was worked out, the compiler's part of it.
        self._task, self._sizing, self._config, self._devices = task, task.sizing, config, hardware.devices
        self._state_bytes, self._gradient_bytes = tree_bytes(state), tree_bytes(state.weights.params)
        self._most_rows, self._neighbours = max(shape.rows for shape in task.sizing.shapes), cluster.neighbours()
        self._workers = config.loader.workers
        if self._workers < 0 and not elsewhere:
            self._workers = workers.suitable_count(sharding.local(self._devices), self._neighbours)
        self._resident = 0  # Bytes a device that are already allocated when the room is measured.
        room = self._room()
        if (fixed := self._state_bytes + self._gradient_bytes) > room.size:
            raise Refusal(
                f"the model's weights, gradients and optimiser state alone need {format_size(fixed)} a device, "
                f"and there is {room}.\n  Choose a smaller model, or a device with more memory."
            )
        self._overflow = 2 * room.size + 1  # Stands for the need of a step that the compiler itself gave up on.

    def fit(
        self,
        compile_step: Callable[[bool, Batch], Any],
        compile_inference: Callable[[Batch], Any],
        stored: Mapping[str, Any] | None,
    ) -> Fit:
        """`compile_step(remat, batch)` and `compile_inference(batch)` return executables."""
        self._compile_step, self._compile_inference = compile_step, compile_inference
        self._resident = self._state_bytes
        plan = MemoryPlan(self._config.remat, self._config.micro_batches)
        if stored and plan.micro_batches <= stored["micro_batches"] <= self._sizing.most_micro_batches:
            plan = MemoryPlan(plan.remat or stored["remat"], stored["micro_batches"])
        need = self._training_need(plan, self._sizing.largest)
        room = self._room()  # After the compiler has taken its share of the host.
        if need > room.size:
            log.info(f"A step needs {self._size(need)} a device, and there is {room}. Making it fit.")
            plan, need = self._fit_training(plan, need, room)
        share, eval_need = self._fit_evaluation(room)
        peak = max(self._peaks.get(one, 0) for one in (need, eval_need))
        fit = Fit(plan._replace(eval_share=share), max(need, eval_need), room, need, self._workers, peak)
        self._explain(fit, stored)
        if self._devices[0].platform != "cpu" and not self._elsewhere:
            self.compile_every_shape(fit.plan)
        return fit

    def compile_every_shape(self, plan: MemoryPlan) -> None:
        """An accelerator's compiler may fail on one shape alone, which a run might meet only hours in."""
        evaluated = {shape_of(one): one for one in self._evaluation_plans(plan.eval_share)}
        platform = self._devices[0].platform
        with Progress("compiling", len(self._sizing.shapes) + len(evaluated)) as progress:
            for shape in self._sizing.shapes:
                step = functools.partial(self._compile_step, plan.remat, self._blank(shape, plan.micro_batches))
                compile_or_refuse(step, "the train step", platform)
                progress.advance()
            for shape in evaluated.values():
                compile_or_refuse(
                    functools.partial(self._compile_inference, self._blank(shape)), "evaluation", platform
                )
                progress.advance()

    def _evaluation_plans(self, share: float) -> list[Plan]:
        sets = self._task.dev_sets(len(self._devices), share).values() if self._task.scorer else []
        return [batches.plan(index) for batches in sets for index in range(len(batches))]

    def _fit_training(self, plan: MemoryPlan, need: int, room: Room) -> tuple[MemoryPlan, int]:
        largest, fixed = self._sizing.largest, self._fixed(self._sizing.largest)
        if not plan.remat:
            plan = plan._replace(remat=True)
            need = self._training_need(plan, largest)
        while need > room.size:
            rows = self._rows(plan.micro_batches)
            options = [
                n for n in range(plan.micro_batches, self._sizing.most_micro_batches + 1) if self._rows(n) < rows
            ]
            if not options:
                raise self._too_large(need, room, plan)
            # Each try costs a compilation, so go straight to the fewest that should do.
            affordable = rows * (room.size - fixed) / max(need - fixed, 1)
            wanted = max(affordable, self._rows(options[-1]))
            plan = plan._replace(micro_batches=next(n for n in options if self._rows(n) <= wanted))
            need = self._training_need(plan, largest)
        return plan, need

    def _fit_evaluation(self, room: Room) -> tuple[float, int]:
        share = 1.0
        while True:
            plans = self._evaluation_plans(share)
            if not plans:
                return share, 0
            needs = [(self._inference_need(plan), plan) for plan in _extremes(plans, len(self._devices))]
            need, worst = max(needs, key=lambda pair: pair[0])
            if need <= room.size:
                return share, need
            scale = _AIM * (room.size - self._state_bytes) / (need - self._state_bytes)
            if worst.rows <= len(self._devices):
                smaller = self._sizing.shrink(worst.blank, scale)
                raise Refusal(
                    f"evaluating {worst.items[0].file} alone, padded to {self._sizing.describe(worst.blank)}, "
                    f"needs {self._size(need)} a device, and there is {room}.\n"
                    f"  About {self._sizing.describe(smaller)} would fit. Cut down the largest dev examples, "
                    "or find more memory."
                )
            share *= min(scale, 0.5)

    def _too_large(self, need: int, room: Room, plan: MemoryPlan) -> Refusal:
        """The refusal of a batch that no plan fits, with a size that the compiler confirms."""
        sizing, row, floor = self._sizing, self._sizing.largest, float(self._state_bytes + self._gradient_bytes)
        headline = (
            f"even the smallest micro-batch of examples of {sizing.describe(row)} needs {self._size(need)} a device, "
            f"and there is {room}.\n"
        )
        for _ in range(6):
            smaller = sizing.shrink(row, _AIM * (room.size - floor) / max(need - floor, 1))
            if (share := tree_bytes(smaller) / tree_bytes(row)) >= 1:
                break
            less = self._training_need(plan, smaller)
            if less <= room.size:
                return Refusal(f"{headline}  {sizing.describe(smaller)} would fit: add {sizing.flag(smaller)}.")
            # The line through the two needs tells how much doesn't depend on the size.
            row, need, floor = smaller, less, max(floor, (less - share * need) / (1 - share))
        return Refusal(f"{headline}  No useful size would fit. Choose a smaller model, or find more memory.")

    def _training_need(self, plan: MemoryPlan, row: Row) -> int:
        if (fixed := self._fixed(row)) >= self._overflow:
            return fixed  # Even a blank batch may be too much to allocate.
        ahead = self._config.loader.prefetch * self._batch_bytes(row)

        def need(shape: Plan) -> int:
            batch = functools.partial(self._blank, shape, plan.micro_batches)
            return self._need(lambda: self._compile_step(plan.remat, batch()), "the train step", beside=ahead)

        return max(map(need, _extremes(self._shapes(row), len(self._devices) * plan.micro_batches)))

    def _shapes(self, row: Row) -> Sequence[Plan]:
        """The task's own, or its last with `row` for the largest example."""
        shapes = self._sizing.shapes
        return shapes if row is self._sizing.largest else [shapes[-1]._replace(blank=row)]

    def _inference_need(self, plan: Plan) -> int:
        optimizer = self._state_bytes - self._gradient_bytes
        return self._need(lambda: self._compile_inference(self._blank(plan)), "evaluation", beside=optimizer)

    def _blank(self, plan: Plan, micro_batches: int = 1) -> Batch:
        if not self._elsewhere:
            return blank_batch(plan, self._devices, micro_batches)
        grid = sharding.row_grid(plan.rows, len(self._devices), micro_batches)
        rows = {name: jax.ShapeDtypeStruct(grid.shape + row.shape, row.dtype) for name, row in plan.blank.items()}
        return Batch(rows, np.zeros(grid.shape, bool), grid)

    def _need(self, compile_it: Callable[[], Any], what: str, beside: int) -> int:
        try:
            peak = step_bytes(compile_or_refuse(compile_it, what, self._devices[0].platform))
            need = peak + beside
            self._peaks[need] = peak
        except Exception as error:  # A TPU's compiler refuses a step that is too large, and a GPU's may.
            if not is_out_of_memory(error):
                raise
            need = self._overflow
        return max(cluster.gather(need))

    def _size(self, need: int) -> str:
        return f"over {format_size(need // 2)}" if need == self._overflow else format_size(need)

    def _rows(self, micro_batches: int) -> int:
        """On one device at one time."""
        return -(-self._most_rows // (len(self._devices) * micro_batches))

    def _batch_bytes(self, row: Row) -> int:
        return max(_share(shape, len(self._devices)) for shape in self._shapes(row))

    def _fixed(self, row: Row) -> int:
        """What no number of micro-batches reduces."""
        batches = (self._config.loader.prefetch + 1) * self._batch_bytes(row)
        return self._state_bytes + self._gradient_bytes + batches

    def _room(self) -> Room:
        rooms = [self._elsewhere] if self._elsewhere else self._measure_rooms()
        if self._config.memory_limit:
            rooms.append(Room(parse_size(self._config.memory_limit), "--memory_limit"))
        return min(Room(*room) for room in cluster.gather(min(rooms, default=Room(2**62, "no known limit"))))

    def _measure_rooms(self) -> list[Room]:
        allocator.release_freed_memory()  # The compiler leaves much of it.
        local, host = sharding.local(self._devices), host_room()
        on_host = local[0].platform == "cpu"
        # The host also holds the batches read ahead, and a checkpoint's copy of the state with its encoding.
        batches = (self._config.loader.prefetch + 2) * len(local) * self._batch_bytes(self._sizing.largest)
        batches += self._workers * workers.BYTES
        spare = HEADROOM * host.size / self._neighbours - 2 * self._state_bytes - batches
        if spare <= 0:
            raise Refusal(
                f"reading batches and saving checkpoints need {format_size(2 * self._state_bytes + batches)} "
                f"on the host, and there is {host}.\n"
                "  Lower --batch_size, the examples' size or --config.loader.workers, or find more memory."
            )
        rooms = [Room(int(spare / len(local)) + self._resident, host.source)] if on_host else []
        limits = [(device.memory_stats() or {}).get("bytes_limit") for device in local]
        return rooms + [Room(int(HEADROOM * limit), "the device's memory") for limit in limits if limit]

    def _explain(self, fit: Fit, stored: Mapping[str, Any] | None) -> None:
        plan, rows = fit.plan, self._most_rows
        log.info(f"Memory: {fit}")
        if plan.remat:
            log.info("  Rematerialising: activations are computed again in the backward pass, not kept.")
        if plan.micro_batches > 1:
            group = count(-(-rows // plan.micro_batches), "example")
            log.info(
                f"  Accumulating {plan.micro_batches} micro-batches. The global batch is still "
                f"{rows}, but BatchNorm sees at most {group} at a time."
            )
        if plan.micro_batches > self._sizing.most_micro_batches:
            log.warning(f"BatchNorm's groups are too small. Lower micro_batches to {self._sizing.most_micro_batches}.")
        if plan.eval_share < 1:
            log.info("  Evaluating in smaller batches, which changes no score.")
        if stored and stored["micro_batches"] != plan.micro_batches:
            log.warning(
                f"this run was using {stored['micro_batches']} micro-batches. "
                "BatchNorm's groups change from here on, and so will the curve, slightly."
            )


def _share(plan: Plan, parts: int) -> int:
    """The bytes in one of a batch's parts."""
    return -(-plan.rows // parts) * tree_bytes(plan.blank)


def _extremes(plans: Sequence[Plan], parts: int) -> list[Plan]:
    """The batch with the most data in a part, and the one with the largest example, if that is another shape."""
    fullest = max(plans, key=lambda plan: (_share(plan, parts), tree_bytes(plan.blank)))
    longest = max(plans, key=lambda plan: (tree_bytes(plan.blank), plan.rows))
    return [fullest] if tree_bytes(longest.blank) == tree_bytes(fullest.blank) else [fullest, longest]
