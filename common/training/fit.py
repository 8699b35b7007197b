"""From a config to a finished run: config -> devices -> workdir -> task -> the loop -> the finished model."""

import atexit
import contextlib
import dataclasses
import functools
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
from ml_collections import ConfigDict

from common import cluster
from common.cluster.stopping import StopRequest
from common.config import classes, recipes, trust
from common.config.editing import Given
from common.config.pieces import blaming
from common.config.values import pieces_in
from common.data.examples import ExampleIndex
from common.hardware import accelerators, devices
from common.hardware.devices import Hardware
from common.io import os_errors, storage
from common.io.console import count, log, showing_messages
from common.io.errors import CRASHED, REFUSED, STOPPED_EARLY, Refusal, Stopped
from common.io.outcome import Outcome
from common.layers.network import Network
from common.runs import provenance, stored, workdir
from common.runs.logs import tracking, writers
from common.task import Task
from common.training import optim
from common.training.trainer import Result, Trainer

MakeTask = Callable[[ConfigDict, ExampleIndex], Task]
Configure = Callable[[ConfigDict, Mapping[str, Given]], None]

_CLUSTER_SECONDS = 300  # For the other processes to start.


@dataclasses.dataclass(frozen=True)
class Run:
    """A finished run."""

    metrics: dict[str, Any]  # Of its model, on the first dev set.
    workdir: str
    step: int
    best_step: int
    load: Callable[[], Any] = dataclasses.field(repr=False)

    @functools.cached_property
    def model(self) -> Any:
        """It is read from the workdir when first used, so that the runs of a sweep don't fill the memory."""
        return self.load()


class Ending(NamedTuple):
    outcome: Outcome
    hardware: Hardware
    network: Network
    metrics: dict[str, Any]  # Of the model, which may be the mean of the best checkpoints.


def fit(
    config: ConfigDict,
    make_task: MakeTask,
    *,
    allow_config_change: bool = False,
    trust_code: bool = False,
    task: str = "",
    configure: Configure = lambda config, given: None,
    load: Callable[[str], Any] | None = None,
) -> Run:
    """Trains, or resumes, the run in `config.workdir`. It changes neither `config` nor anything global.

    A fault raises `Refusal`. A signal or `config.max_minutes` saves, and raises `Stopped`.
    Keel's own tasks pass their name as `task`, `configure` to complete the config, and `load` to open a workdir.
    """
    _refuse_while_importing()
    with (
        showing_messages(),
        devices.leaving_settings_alone(),
        _freeing_compiled_code(),
        trust.trusting(trust_code),
        _ending_the_job(),
        os_errors.as_refusals(),
        StopRequest() as stop,
    ):
        config, given = recipes.from_program(config, task)
        _join_cluster(config.platform)
        with blaming(pieces_in(config).values()):
            configure(config, given)
        ending = train(config, make_task, stop, allow_config_change=allow_config_change)
        log.info(ending.outcome.text)
        was_signalled = stop.was_signalled()
    if ending.outcome.status == STOPPED_EARLY:
        raise Stopped(ending.outcome.text)
    if was_signalled:  # A sweep must not go on to its next run.
        raise Stopped("this run is finished, but a signal asked the program to stop.")
    data = ending.outcome.data
    # The program may change its working folder, or train on in this workdir, before it asks for the model.
    checkpoint = "average" if data.get("average", {}).get("used") else data["best_step"]
    spec = f"{storage.open_path(config.workdir)}:{checkpoint}"
    opener = load or functools.partial(_load_network, ending.network, config.task)
    return Run(ending.metrics, config.workdir, data["step"], data["best_step"], functools.partial(opener, spec))


def train(
    config: ConfigDict,
    make_task: MakeTask,
    stop: StopRequest,
    *,
    allow_config_change: bool = False,
    dry_run: bool = False,
) -> Ending:
    """What `fit` and the commands share, once the config is complete and the processes have met."""
    # The quick refusals come before the scan of the data, which can take minutes.
    tracking.require_wandb(config)
    _drop_idle_fields(config)
    hardware = devices.start(config.platform, config.precision, config.devices, config.deterministic)
    if config.batch_per_device:
        workdir.make_batch_global(config, len(hardware.devices))
    with blaming(pieces_in(config).values()), workdir.Workdir(config, allow_change=allow_config_change) as folder:
        own_classes = provenance.OwnClasses(config)
        trainer = Trainer(make_task(config, folder.examples), config, hardware, folder)
        if dry_run:
            data = {"dry_run": True, "workdir": config.workdir, "memory": trainer.memory.to_json()}
            return Ending(Outcome(data, "Every check passed."), hardware, trainer.network, {})
        result = trainer.run(stop)
        added = _finish(trainer, hardware, stop) if result.finished else Outcome({}, "")
        if result.finished and cluster.is_leader():
            own_classes.require_unchanged(folder.path)
    cluster.gather(None)  # Each process keeps heeding signals until the leader has saved.
    average = added.data.get("average", {})
    metrics = average["metrics"] if average.get("used") else result.metrics
    metrics = metrics | {name: value for name, value in added.data.items() if name != "average"}
    return Ending(_outcome(trainer, result, added), hardware, trainer.network, metrics)


def _finish(trainer: Trainer, hardware: Hardware, stop: StopRequest) -> Outcome:
    """The work that follows the last checkpoint: averaging, and then the task's own, such as tuning a decoder."""
    task = trainer.task
    if not (task.finish or trainer.config.average.best > 1):
        return Outcome({}, "")
    stop.heed_at_once()
    lines = []
    data = {}
    average = trainer.score_average()
    if average and task.scorer:
        verdict = "That is the model." if average["used"] else "It is not used."
        headline = task.scorer.headline(average["metrics"])
        lines.append(f"The mean of its {len(average['steps'])} best: {headline}. {verdict}")
        data["average"] = average
    if task.finish:
        added = task.finish(hardware)
        lines += filter(None, [added.text])
        data |= added.data
    trainer.reporter.add(lines)
    return Outcome(data, "\n".join(lines))


def _outcome(trainer: Trainer, result: Result, added: Outcome) -> Outcome:
    config = trainer.config
    data = {"workdir": config.workdir, "step": result.step, "finished": result.finished, "best_step": result.best_step}
    data |= result.metrics | added.data
    if not result.finished and result.step:
        text = f"Stopped and saved at step {result.step:,}. Run the same command again to go on."
        return Outcome(data, text, STOPPED_EARLY)
    if not result.finished:
        return Outcome(data, "Stopped before the first step. Run the same command again.", STOPPED_EARLY)
    lines = [f"Trained for {count(result.step, 'step')}. The model is --model={config.workdir}"]
    if result.metrics and trainer.task.scorer:
        headline = trainer.task.scorer.headline(result.metrics)
        lines.append(f"Its best checkpoint is step {result.best_step:,}: {headline}")
    lines.append(added.text)
    if cluster.is_leader():
        report = trainer.workdir.path / workdir.REPORT
        if report.is_file():
            lines.append(f"Its report is {report}")
        if config.kpis:
            lines += writers.kpis(trainer.workdir.path, len(trainer.devices))
    return Outcome(data, "\n".join(filter(None, lines)))


def _drop_idle_fields(config: ConfigDict) -> None:
    """So that config.json has no weight decay that was never applied."""
    idle = optim.idle_fields(config.optimizer)
    given = recipes.edited(config) if idle else {}
    for field in idle:
        if f"optimizer.{field}" in given:
            log.warning(f"config.optimizer.{field} changes nothing, since this optimiser is not given it.")
        with config.unlocked():
            del config.optimizer[field]


def _load_network(network: Network, task: str, spec: str) -> Any:
    with trust.trusting(True):  # The config is the one that this program wrote.
        network = network.merged()
        return network.bind(stored.open_model(spec, task).weights(network))


def _refuse_while_importing() -> None:
    source = classes.importing.get()
    if source:
        raise classes.ImportWouldTrain(
            f'importing {source} for its class would start training. Put that under `if __name__ == "__main__":`'
        )


def _join_cluster(platform: str) -> None:
    """JAX can join the other processes only once, so they stay together until the program ends."""
    member = accelerators.membership(platform) if cluster.size() == 1 else None
    if member:
        cluster.join(member, _CLUSTER_SECONDS, lambda _, cause: log.error(cause))
        atexit.register(_leave_cluster)
    cluster.quieten_followers()


def _leave_cluster() -> None:
    with cluster.leaving(0, ""):
        pass


@contextlib.contextmanager
def _freeing_compiled_code() -> Iterator[None]:
    """JAX would keep every run's steps. On a CPU each takes thousands of memory maps, and Linux allows 65,530."""
    try:
        yield
    finally:
        jax.clear_caches()


@contextlib.contextmanager
def _ending_the_job() -> Iterator[None]:
    """A fault or a signal in one of several processes can't be caught, since the others would wait for it for ever."""
    try:
        yield
    except (Exception, Stopped) as error:
        if cluster.size() == 1:
            raise
        status = REFUSED if isinstance(error, Refusal) else CRASHED
        if isinstance(error, Stopped):
            status = STOPPED_EARLY
        with cluster.leaving(status, str(error) or repr(error)):
            log.error(traceback.format_exc() if status == CRASHED else error)
