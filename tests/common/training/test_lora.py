"""Low-rank adapters, against their plain definition: the same model with merged kernels."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import common
from common.data import batches
from common.data.batches import Batch
from common.hardware import sharding
from common.hardware.devices import Hardware
from common.io import storage
from common.layers import Dense, Repeated
from common.layers.lora import Lora
from common.layers.network import Network
from common.runs.checkpoint import Checkpoints
from common.runs.stored import open_model
from common.task import Losses, Term
from common.training import start
from common.training.memory.layout import Layout
from common.training.program import Program
from tests import toy


class Block(nnx.Module):
    def __init__(self, width, rngs):
        self.dense = Dense(width, width, rngs=rngs)

    def __call__(self, x, mode):
        return x + jnp.tanh(self.dense(x))


class Checkpointed(nnx.Module):
    def __init__(self, width, rngs):
        self.inner = Block(width, rngs)

    def __call__(self, x, mode):
        return mode.run(self.inner, x)


class Model(nnx.Module):
    def __init__(self, rngs):
        self.flax = nnx.Linear(3, 8, rngs=rngs)
        self.stack = Repeated(lambda: Checkpointed(8, rngs), 4, recomputable=True)
        self.read = Dense(8, 8, rngs=rngs)
        self.tied = Dense(8, 8, rngs=rngs)
        self.twin = Dense(8, 8, rngs=rngs)
        self.twin.kernel = self.tied.kernel
        self.output = Dense(8, 1, rngs=rngs)

    def __call__(self, x, mode):
        x = self.stack(self.flax(x), mode)
        x = self.read(x) + x @ self.read.kernel[...].T + self.read.bias[...]
        return self.output(self.twin(jnp.tanh(self.tied(x))))[:, 0]


class Squares(toy.Task):
    def build_model(self, rngs):
        return Model(rngs)

    def loss(self, model, rows, mode):
        error = model(rows["x"], mode) - rows["y"]
        return Losses({"square": Term(jnp.square(error).sum(where=mode.real), mode.real.sum())})


def merged(arrays, scale):
    plain = {name: array for name, array in arrays.items() if ".lora_" not in name}
    for layer in [name.removesuffix(".lora_a") for name in arrays if name.endswith(".lora_a")]:
        change = jnp.einsum("...ir,...ro->...io", arrays[f"{layer}.lora_a"], arrays[f"{layer}.lora_b"])
        plain[f"{layer}.kernel"] = plain[f"{layer}.kernel"] + scale * change
    return plain


@pytest.mark.parametrize(
    ("level", "micro_batches", "remat"), [("none", 1, False), ("optimizer", 2, True), ("weights", 2, False)]
)
def test_a_step_has_the_loss_and_gradients_of_merged_kernels(level, micro_batches, remat):
    config = toy.get_config()
    config.update(batch_size=16, micro_batches=micro_batches)
    config.data.examples = 16
    config.lora.update(rank=2, alpha=3.0)
    config.optimizer.update(name="sgd", clip_norm=0.0, weight_decay=0.0)  # Its trace is then the gradient.
    config.average.ema = 0.9
    task = Squares(config)
    program = Program(task, config, Hardware(jax.devices()))
    program.lay_out(Layout(jax.devices(), level))
    assert program.network.adapted == ["flax", "read", "stack.blocks.inner.dense"]
    weights = toy.some_weights(program.network)
    loaded = batches.assemble(task.batches, 0, jax.devices(), micro_batches)
    state = program.layout.place(jax.device_get(program.initial_state(weights)))
    state, report = sharding.to_host(program.train_step(remat)(state, loaded.placed))

    plain = Network(task.build_model)

    def loss(params, x, y):
        model = plain.bind(plain.shapes.replacing(merged(weights.stats | params, 1.5)))
        return jnp.square(model(x, common.Mode()) - y).mean()

    rows = loaded.batch.rows
    expected = jax.jit(jax.value_and_grad(loss))(weights.params, rows["x"].reshape(16, 3), rows["y"].reshape(16))
    toy.assert_close((report.loss, state.optimizer["moments"].trace), expected)
    learned = {f"{layer}.lora_{half}" for layer in program.network.adapted for half in "ab"}
    assert state.optimizer["average"].keys() == weights.params.keys() == learned | {"output.kernel", "output.bias"}
    np.testing.assert_equal(state.weights.stats, weights.stats)


class Wide(nnx.Module):
    def __init__(self, rngs, stacked):
        if stacked:
            self.layers = nnx.List([Repeated(lambda: Checkpointed(256, rngs), 32, recomputable=True)])
        else:
            self.layers = nnx.List([Block(256, rngs) for _ in range(8)])

    def __call__(self, x, mode):
        for layer in self.layers:
            x = layer(x, mode)
        return x[:, 0]


def compiled_step(stacked, remat=False, micro_batches=1, rows=4, **lora):
    config = toy.get_config()
    config.lora.update(rank=1, **lora)
    task = Squares(config)
    task.build_model = lambda rngs: Wide(rngs, stacked)
    program = Program(task, config, Hardware(jax.devices()[:1]))
    shape = 1, micro_batches, rows
    arrays = {"x": np.zeros((*shape, 256), np.float32), "y": np.zeros(shape, np.float32)}
    batch = Batch(arrays, np.ones(shape, bool), np.zeros(shape, np.int32))
    return program.train_step(remat).lower(program.shapes, batch).compile()


@pytest.mark.parametrize(("remat", "micro_batches"), [(False, 1), (True, 2)])
def test_a_step_makes_no_copy_of_the_frozen_weights(remat, micro_batches):
    sizes = compiled_step(True, remat=remat, micro_batches=micro_batches).memory_analysis()
    fresh = sizes.temp_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    assert fresh < 32 * 256 * 256 * 4 / 4


@pytest.mark.parametrize(("layers", "products"), [((), 8 + 7), (("layers.6", "layers.7"), 8 + 1)])
def test_only_the_layers_above_an_adapter_cost_a_second_product(layers, products):
    flops = compiled_step(False, rows=64, layers=layers).cost_analysis()["flops"]
    assert flops / (2 * 64 * 256 * 256) == pytest.approx(products, abs=0.7)


@pytest.fixture(scope="module")
def source(keel, tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    keel(toy.train, f"--workdir={folder}", "--total_step=2")
    return folder


def lora_flags(source):
    averaging = "--config.average.ema=0.9", "--config.average.best=3"
    return f"--init_from_pretrained_model={source}", "--config.lora.rank=2", "--config.lora.alpha=3", *averaging


@pytest.fixture(scope="module")
def run(keel, source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    keel(toy.train, f"--workdir={folder}", *lora_flags(source))
    return folder


def test_step_0_is_the_source(source):
    config = toy.get_config()
    config.init_from_pretrained_model = str(source)
    config.lora.rank = 2
    task = toy.Task(config)
    weights = start.first_state(task, config, Program(task, config, Hardware(jax.devices()))).weights
    np.testing.assert_equal(jax.device_get(merged(weights.named(), 8.0)), open_model(str(source), "toy").arrays)
    assert weights.params["hidden.lora_a"].all()


def test_checkpoints_hold_no_frozen_weight_and_open_merged(source, run):
    before = open_model(str(source), "toy").arrays
    items = Checkpoints(run).read(12, ["weights", "optimizer", "live"]).items
    frozen = {"hidden.kernel", "norm.scale", "norm.bias"}
    assert not [name for arrays in items.values() for name in arrays if name.endswith(tuple(frozen))]
    np.testing.assert_equal(Checkpoints(run).read_base(12), {name: before[name] for name in frozen})
    model = open_model(f"{run}:12", "toy")
    toy.assert_close(model.arrays, merged(before | items["weights"], 1.5), 1e-6)
    changed = {name for name, array in model.arrays.items() if not np.array_equal(array, before[name])}
    assert changed == {"hidden.kernel", "output.kernel", "output.bias"} and model.config.lora.rank == 0


def dev_error(model):
    points = [toy.point(number) for number in range(11)]
    x, y = (np.stack([point[name] for point in points]) for name in "xy")
    return float(abs(model(x, common.Mode()) - y).mean())


def test_the_average_is_that_of_the_merged_models_and_each_scores_what_the_run_said(run):
    network = Network(lambda rngs: toy.Model(True, rngs))
    each = [open_model(f"{run}:{step}", "toy") for step in (4, 8, 12)]
    average = open_model(f"{run}:average", "toy")
    toy.assert_close(average.arrays, jax.tree.map(lambda *all: np.mean(all, 0), *(one.arrays for one in each)), 1e-6)
    said = [*toy.metrics_lines(run, "eval"), json.loads((run / "average.json").read_text())["metrics"]]
    errors = [dev_error(network.bind(model.weights(network))) for model in [*each, average]]
    assert errors == pytest.approx([line["error"] for line in said], rel=1e-4)


@pytest.mark.parametrize("scheme", ["", "memory:/"])
def test_it_resumes_exactly_once_its_source_has_gone(keel, source, run, tmp_path, scheme):
    copy = shutil.copytree(source, tmp_path / "source")
    flags = f"--workdir={scheme}{tmp_path / 'run'}", *lora_flags(copy)
    keel(toy.train, *flags, "--max_minutes=1e-9", status=75)
    shutil.rmtree(copy)
    assert "Resuming from step 1" in keel(toy.train, *flags).err
    resumed = Checkpoints(storage.open_path(f"{scheme}{tmp_path / 'run'}"))
    np.testing.assert_equal(
        *(one.read(12, ["weights", "optimizer", "live"]).items for one in (resumed, Checkpoints(run)))
    )
    np.testing.assert_equal(toy.last_weights(f"{scheme}{tmp_path / 'run'}"), toy.last_weights(run))


def test_fit_goes_on_from_a_merged_model_and_returns_one(run, tmp_path):
    config = toy.get_config()
    config.update(workdir=str(tmp_path), init_from_pretrained_model=f"{run}:last", total_step=2)
    config.lora.update(rank=1, whole=("norm",))
    tuned = common.fit(config, toy.Task)
    assert type(tuned.model.hidden) is Dense and dev_error(tuned.model) == pytest.approx(tuned.metrics["error"], 1e-4)
    np.testing.assert_equal(
        Checkpoints(tmp_path).read_base(2), {"hidden.kernel": toy.last_weights(run)["hidden.kernel"]}
    )


@pytest.mark.parametrize("fault", ["missing", "cut short", "another run's"])
def test_damaged_frozen_weights_are_refused(toy_train, source, run, tmp_path, fault):
    copy = shutil.copytree(run, tmp_path / "run")
    if fault == "cut short":
        for file in (copy / "frozen_weights/weights").rglob("d/*"):
            file.write_bytes(file.read_bytes()[:-9])
    else:
        shutil.rmtree(copy / "frozen_weights")
    if fault == "another run's":
        Checkpoints(copy).write_base({name: array + 1 for name, array in Checkpoints(run).read_base(12).items()})
    with pytest.raises(common.Refusal, match="frozen_weights are damaged"):
        open_model(str(copy), "toy")
    assert "frozen_weights are damaged" in toy_train(*lora_flags(source), status=2).err
    assert toy.saved_steps(copy) == toy.saved_steps(run)


def test_a_run_that_starts_afresh_replaces_the_frozen_weights(toy_train, run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    shutil.rmtree(copy / "checkpoints")
    toy_train(*lora_flags(f"{run}:last"))
    np.testing.assert_equal(Checkpoints(copy).read_base(12)["hidden.kernel"], toy.last_weights(run)["hidden.kernel"])


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--init_from_pretrained_model=", "this run has none"),
        ("--freeze=hidden", "nothing to adapt"),
        ("--config.lora.layers=hidde", "Did you mean hidden?"),
        ("--config.lora.layers=hidden,norm", "'norm', which has nothing to adapt"),
        ("--config.lora.whole=head", "config.lora.whole names 'head'"),
    ],
)
def test_what_makes_no_sense_is_refused(toy_train, source, flag, message):
    assert message in toy_train(*lora_flags(source), flag, status=2).err


@pytest.mark.parametrize(
    "flag", ["--config.lora.rank=3", "--config.lora.rank=0", "--config.lora.alpha=1", "--freeze=output"]
)
def test_adapters_cant_change_on_resuming(keel, source, run, flag):
    ran = keel(toy.train, f"--workdir={run}", *lora_flags(source), flag, "--allow_config_change", status=2)
    assert "adapters can't change" in ran.err


def test_a_frozen_layer_that_the_source_lacks_is_refused():
    task = toy.Task(toy.get_config())
    task.warm_start = lambda weights, source: weights.replacing({"hidden.kernel": np.ones((3, 8), np.float32)})
    network = Network(task.build_model, lora=Lora(1, 1.0))
    with pytest.raises(common.Refusal, match=r"doesn't supply norm\.bias"):
        start.warm_start(task, network, toy.some_weights(network), "source")
