"""The memory plan: sizes the compiled steps before the first is taken, and makes them fit or says what would.

A step that is too large is first rematerialised, and then split into more and more micro-batches.
If that is not enough, the same is tried with the optimiser's state sharded, and then with the weights too.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from ml_collections import ConfigDict

from common import cluster
from common.data import workers
from common.data.batches import Batch, blank_batch
from common.data.plans import Plan, Row, Sizing, shape_of
from common.hardware import sharding
from common.hardware.capacity import Room, format_size, parse_size
from common.hardware.compiling import compile_or_refuse
from common.hardware.devices import Hardware
from common.io.console import Progress, count, log
from common.io.errors import Refusal, is_out_of_memory
from common.runs.state import State
from common.task import Task
from common.training.memory.available import HEADROOM as HEADROOM
from common.training.memory.available import measure_rooms
from common.training.memory.layout import LEVELS, SHARDED, Layout
from common.training.memory.sizes import largest_plans, part_bytes, step_bytes, tree_bytes

_AIM = 0.9  # The share of the room to aim for, when guessing a size that will fit.
_RETREAT = 0.7  # The share of its estimate to suggest, when a step ran out of memory all the same.


class MemoryPlan(NamedTuple):
    """The settings that trade speed for memory."""

    remat: bool
    micro_batches: int
    eval_share: float = 1.0  # Of the task's usual evaluation batch.
    sharding: str = "none"


class TooLarge(Refusal):
    """No plan fits under one layout of the state."""


class Fit(NamedTuple):
    """The plan that was chosen, with the memory that it needs and the memory that there is."""

    plan: MemoryPlan
    need: int  # Bytes on each device, for the largest training or evaluation batch.
    room: Room
    training_need: int  # The same for training alone.
    workers: int  # For the loader.
    peak: int = 0  # The compiler's own figure for the largest step, without what lies beside it.
    asked_sharding: str = "none"  # The config's, which the plan may have gone beyond.

    def __str__(self) -> str:
        return f"about {format_size(self.need)} a device, of {self.room}"

    @property
    def has_plenty(self) -> bool:
        return 3 * self.need < self.room.size

    def to_json(self) -> dict[str, Any]:
        facts = {"need": self.need, "available": self.room.size, "asked_sharding": self.asked_sharding}
        return self.plan._asdict() | facts

    @contextlib.contextmanager
    def explaining(self, sizing: Sizing) -> Iterator[None]:
        """Turns memory that runs out all the same into a refusal."""
        try:
            yield
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            limit = format_size(_RETREAT * self.need).replace(" ", "")
            smaller = sizing.shrink(sizing.largest, _RETREAT)
            raise Refusal(
                f"memory ran out, though a step was sized at {self}. Saved checkpoints are intact.\n"
                f"  Something else may be using it. Free that, or run again with --memory_limit={limit}; "
                f"a new run could also use {sizing.flag(smaller)}."
            ) from error


def least_sharded(
    attempt: Callable[[Layout, bool], Fit],
    config: ConfigDict,
    devices: Sequence[jax.Device],
    stored: Mapping[str, Any] | None = None,
) -> Fit:
    """The result of the first `attempt(layout, is_last)` that doesn't raise TooLarge, from `config.sharding` on.

    A resumed run starts from the layout of its `stored` plan, unless `config.sharding` has been changed.
    """
    first = config.sharding
    if stored and stored.get("asked_sharding") == first and stored.get("sharding") in LEVELS:
        first = max(first, stored["sharding"], key=LEVELS.index)  # On one device, nothing was sharded.
    levels = LEVELS[LEVELS.index(first) :] if len(devices) > 1 else LEVELS[:1]
    for level, following in itertools.pairwise(levels):
        try:
            return attempt(Layout(devices, level), False)
        except TooLarge:
            log.info(f"No plan fits with sharding={level}. Trying sharding={following}.")
    return attempt(Layout(devices, levels[-1]), True)


class Planner:
    """Chooses the memory plan. Every process runs it, on the same numbers, and so reaches the same plan."""

    def __init__(
        self,
        task: Task,
        config: ConfigDict,
        hardware: Hardware,
        state: State,
        elsewhere: Room | None = None,
        layout: Layout | None = None,
        advises: bool = True,
    ) -> None:
        """Refuses a model whose state alone is too large. Only the shapes of `state` are used.

        `elsewhere` is the room on a device of another machine. Nothing is then measured or allocated on this one.
        If it `advises`, it compiles smaller steps before it refuses, to name a size that fits.
        """
        self._layout = layout or Layout(hardware.devices)
        self._advises = advises
        self._elsewhere = elsewhere
        self._peaks: dict[int, int] = {}  # For each need that was worked out, the compiler's part of it.
        self._task = task
        self._sizing = task.sizing
        self._config = config
        self._devices = hardware.devices
        self._state_bytes = self._layout.state_bytes(state)
        self._gradient_bytes = self._layout.gradient_bytes(state)
        # LoRA's frozen weights are in no checkpoint, and evaluation reads them where they lie.
        changing = state._replace(weights=state.weights._replace(stats={})) if config.lora.rank else state
        self._base_bytes = self._state_bytes - self._layout.state_bytes(changing)
        self._checkpoint_bytes = tree_bytes(changing)
        self._has_statistics = bool(state.weights.stats)  # Without any, there is no BatchNorm to speak of.
        self._most_rows = max(shape.rows for shape in task.sizing.shapes)
        self._workers = config.loader.workers
        if self._workers < 0 and not elsewhere:
            self._workers = workers.suitable_count(sharding.local(self._devices), cluster.neighbours())
        self._resident = 0  # Bytes a device that are already allocated when the room is measured.
        # `fit` is given these two.
        self._compile_step: Callable[[bool, Batch], Any]
        self._compile_inference: Callable[[Batch], Any]

        room = self._room()
        fixed = self._state_bytes + self._gradient_bytes
        if fixed > room.size:
            sharded = "even when sharded, " if self._layout.shards else ""
            raise TooLarge(
                f"the model's weights, gradients and optimiser state alone need {format_size(fixed)} a device, "
                f"{sharded}and there is {room}.\n  Choose a smaller model, more devices, or a device with more memory."
            )
        self._overflow = 2 * room.size + 1  # Stands for the need of a step that the compiler itself gave up on.

    def fit(
        self,
        compile_step: Callable[[bool, Batch], Any],
        compile_inference: Callable[[Batch], Any],
        stored: Mapping[str, Any] | None,
    ) -> Fit:
        """Finds a plan that fits, or refuses. `stored` is the plan of the run that is being resumed, if any.

        `compile_step(remat, batch)` and `compile_inference(batch)` return executables.
        """
        self._compile_step = compile_step
        self._compile_inference = compile_inference
        self._resident = self._state_bytes
        plan = MemoryPlan(self._config.remat, self._config.micro_batches)
        if stored and plan.micro_batches <= stored["micro_batches"] <= self._sizing.most_micro_batches:
            plan = MemoryPlan(plan.remat or stored["remat"], stored["micro_batches"])
        need = self._training_need(plan, self._sizing.largest)
        room = self._room()  # After the compiler has taken its share of the host.
        if need > room.size:
            log.info(f"A step needs {self._format_need(need)} a device, and there is {room}. Making it fit.")
            plan, need = self._fit_training(plan, need, room)
        share, eval_need = self._fit_evaluation(room)
        peak = max(self._peaks.get(one, 0) for one in (need, eval_need))
        plan = plan._replace(eval_share=share, sharding=self._layout.level)
        fit = Fit(plan, max(need, eval_need), room, need, self._workers, peak, self._config.sharding)
        self._explain(fit, stored)
        if self._devices[0].platform != "cpu" and not self._elsewhere:
            self.compile_every_shape(fit.plan)
        return fit

    def compile_every_shape(self, plan: MemoryPlan) -> None:
        """Compiles each shape of batch now. An accelerator's compiler may fail on one that is met only hours in."""
        evaluated = {shape_of(one): one for one in self._evaluation_plans(plan.eval_share)}
        platform = self._devices[0].platform
        with Progress("compiling", len(self._sizing.shapes) + len(evaluated)) as progress:
            for shape in self._sizing.shapes:
                step = functools.partial(self._compile_step, plan.remat, self._blank(shape, plan.micro_batches))
                compile_or_refuse(step, "the train step", platform)
                progress.advance()
            for shape in evaluated.values():
                inference = functools.partial(self._compile_inference, self._blank(shape))
                compile_or_refuse(inference, "evaluation", platform)
                progress.advance()

    def _evaluation_plans(self, share: float) -> list[Plan]:
        sets = self._task.dev_sets(len(self._devices), share).values() if self._task.scorer else []
        return [batches.plan(index) for batches in sets for index in range(len(batches))]

    def _fit_training(self, plan: MemoryPlan, need: int, room: Room) -> tuple[MemoryPlan, int]:
        """Turns on rematerialisation, and then adds micro-batches until the step fits. Returns its need too."""
        largest = self._sizing.largest
        fixed = self._fixed_bytes(self._sizing.largest)
        if not plan.remat:
            plan = plan._replace(remat=True)
            need = self._training_need(plan, largest)
        while need > room.size:
            rows = self._rows_at_once(plan.micro_batches)
            allowed = range(plan.micro_batches, self._sizing.most_micro_batches + 1)
            options = [n for n in allowed if self._rows_at_once(n) < rows]
            if not options:
                raise self._too_large(need, room, plan)
            # Each try costs a compilation, so go straight to the fewest that should do.
            affordable = rows * (room.size - fixed) / max(need - fixed, 1)
            wanted = max(affordable, self._rows_at_once(options[-1]))
            plan = plan._replace(micro_batches=next(n for n in options if self._rows_at_once(n) <= wanted))
            need = self._training_need(plan, largest)
        return plan, need

    def _fit_evaluation(self, room: Room) -> tuple[float, int]:
        """The share of the usual evaluation batch that fits, and the bytes that it needs."""
        share = 1.0
        while True:
            plans = self._evaluation_plans(share)
            if not plans:
                return share, 0
            needs = [(self._inference_need(plan), plan) for plan in largest_plans(plans, len(self._devices))]
            need, worst = max(needs, key=lambda pair: pair[0])
            if need <= room.size:
                return share, need
            scale = _AIM * (room.size - self._state_bytes) / (need - self._state_bytes)
            if worst.rows <= len(self._devices):
                smaller = self._sizing.shrink(worst.blank, scale)
                raise TooLarge(
                    f"evaluating {worst.items[0].file} alone, padded to {self._sizing.describe(worst.blank)}, "
                    f"needs {self._format_need(need)} a device, and there is {room}.\n"
                    f"  About {self._sizing.describe(smaller)} would fit. Cut down the largest dev examples, "
                    "or find more memory."
                )
            share *= min(scale, 0.5)

    def _too_large(self, need: int, room: Room, plan: MemoryPlan) -> TooLarge:
        """The refusal of a batch that no plan fits, with a size that the compiler confirms."""
        sizing = self._sizing
        row = sizing.largest
        floor = float(self._state_bytes + self._gradient_bytes)  # The part of the need that no smaller row reduces.
        headline = (
            f"even the smallest micro-batch of examples of {sizing.describe(row)} "
            f"needs {self._format_need(need)} a device, and there is {room}.\n"
        )
        if not self._advises:
            return TooLarge(headline)
        for _ in range(6):
            smaller = sizing.shrink(row, _AIM * (room.size - floor) / max(need - floor, 1))
            share = tree_bytes(smaller) / tree_bytes(row)
            if share >= 1:
                break
            smaller_need = self._training_need(plan, smaller)
            if smaller_need <= room.size:
                return TooLarge(f"{headline}  {sizing.describe(smaller)} would fit: add {sizing.flag(smaller)}.")
            # The line through the two needs tells how much doesn't depend on the size.
            floor = max(floor, (smaller_need - share * need) / (1 - share))
            row = smaller
            need = smaller_need
        return TooLarge(f"{headline}  No useful size would fit. Choose a smaller model, or find more memory.")

    def _training_need(self, plan: MemoryPlan, row: Row) -> int:
        """The bytes on each device for training under `plan`, if `row` is the largest example."""
        fixed = self._fixed_bytes(row)
        if fixed >= self._overflow:
            return fixed  # Even a blank batch may be too much to allocate.
        ahead = self._config.loader.prefetch * self._batch_bytes(row)

        def need(shape: Plan) -> int:
            batch = functools.partial(self._blank, shape, plan.micro_batches)
            return self._need(lambda: self._compile_step(plan.remat, batch()), "the train step", beside=ahead)

        return max(map(need, largest_plans(self._shapes(row), len(self._devices) * plan.micro_batches)))

    def _shapes(self, row: Row) -> Sequence[Plan]:
        """The task's shapes of batch. For a `row` other than its largest, just the last shape, with that row."""
        shapes = self._sizing.shapes
        return shapes if row is self._sizing.largest else [shapes[-1]._replace(blank=row)]

    def _inference_need(self, plan: Plan) -> int:
        beside = self._state_bytes
        if self._layout.level != "optimizer":  # There, evaluation has a sharded copy of the weights of its own.
            beside -= self._gradient_bytes + self._base_bytes
        return self._need(lambda: self._compile_inference(self._blank(plan)), "evaluation", beside=beside)

    def _blank(self, plan: Plan, micro_batches: int = 1) -> Batch:
        """A batch of the plan's shape to compile for. For another machine, its rows are only shapes."""
        if not self._elsewhere:
            return blank_batch(plan, self._devices, micro_batches)
        grid = sharding.row_grid(plan.rows, len(self._devices), micro_batches)
        rows = {name: jax.ShapeDtypeStruct(grid.shape + row.shape, row.dtype) for name, row in plan.blank.items()}
        return Batch(rows, np.zeros(grid.shape, bool), grid)

    def _need(self, compile_it: Callable[[], Any], what: str, beside: int) -> int:
        """The compiled step's peak, plus the bytes that lie `beside` it, on the process that needs the most."""
        try:
            peak = step_bytes(compile_or_refuse(compile_it, what, self._devices[0].platform))
            need = peak + beside
            self._peaks[need] = peak
        except Exception as error:  # A TPU's compiler refuses a step that is too large, and a GPU's may.
            if not is_out_of_memory(error):
                raise
            need = self._overflow
        return max(cluster.gather(need))

    def _format_need(self, need: int) -> str:
        return f"over {format_size(need // 2)}" if need == self._overflow else format_size(need)

    def _rows_at_once(self, micro_batches: int) -> int:
        """The rows on one device in one micro-batch."""
        return -(-self._most_rows // (len(self._devices) * micro_batches))

    def _batch_bytes(self, row: Row) -> int:
        return max(part_bytes(shape, len(self._devices)) for shape in self._shapes(row))

    def _fixed_bytes(self, row: Row) -> int:
        """The bytes on each device that no number of micro-batches reduces."""
        batches = (self._config.loader.prefetch + 1) * self._batch_bytes(row)
        return self._state_bytes + self._gradient_bytes + batches

    def _room(self) -> Room:
        """The memory for each device, under the tightest limit on any process."""
        rooms = [self._elsewhere] if self._elsewhere else self._measure_rooms()
        if self._config.memory_limit:
            rooms.append(Room(parse_size(self._config.memory_limit), "--memory_limit"))
        return min(Room(*room) for room in cluster.gather(min(rooms, default=Room(2**62, "no known limit"))))

    def _measure_rooms(self) -> list[Room]:
        local = sharding.local(self._devices)
        batches = (self._config.loader.prefetch + 2) * len(local) * self._batch_bytes(self._sizing.largest)
        loader = batches + self._workers * workers.BYTES
        return measure_rooms(local, self._checkpoint_bytes, loader, self._resident)

    def _explain(self, fit: Fit, stored: Mapping[str, Any] | None) -> None:
        """Logs the plan, and what it changes."""
        plan = fit.plan
        rows = self._most_rows
        log.info(f"Memory: {fit}")
        if plan.sharding in SHARDED:
            log.info(f"  Sharding {SHARDED[plan.sharding]} over {len(self._devices)} devices.")
        if plan.remat:
            log.info("  Rematerialising: activations are computed again in the backward pass, not kept.")
        if plan.micro_batches > 1:
            group = count(-(-rows // plan.micro_batches), "example")
            but = f", but BatchNorm sees at most {group} at a time" if self._has_statistics else ""
            log.info(f"  Accumulating {plan.micro_batches} micro-batches. The global batch is still {rows}{but}.")
        if self._has_statistics and plan.micro_batches > self._sizing.most_micro_batches:
            log.warning(f"BatchNorm's groups are too small. Lower micro_batches to {self._sizing.most_micro_batches}.")
        if plan.eval_share < 1:
            log.info("  Evaluating in smaller batches, which changes no score.")
        if stored and stored["micro_batches"] != plan.micro_batches:
            what = "BatchNorm's groups change" if self._has_statistics else "The rounding changes"
            log.warning(
                f"this run was using {stored['micro_batches']} micro-batches. "
                f"{what} from here on, and so will the curve, slightly."
            )
