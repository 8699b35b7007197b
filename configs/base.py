"""The engine's fields, each documented once. Every recipe starts from these."""

from collections.abc import Callable

from ml_collections import ConfigDict

from common.io.errors import Refusal, suggest


def get_config() -> ConfigDict:
    config = ConfigDict()

    config.task = ""  # "asr" or "segmentation": the command that this recipe is for.
    config.workdir = ""  # Empty means runs/<recipe>.
    config.platform = "auto"  # auto, cpu, gpu or tpu.
    config.devices = ()  # Which of the visible devices to use, by number. None means all.
    config.precision = "auto"  # float32, bfloat16, or auto: bfloat16 where the accelerator has it.
    config.deterministic = False  # Make a GPU's results repeat bit for bit, which slows its steps.
    config.seed = 0
    config.init_from_pretrained_model = ""  # Where the first weights come from. Empty means at random.
    config.freeze = ()  # Layers that keep their weights and statistics, by the start of their names.
    config.freeze_statistics = ()  # Layers whose BatchNorms keep their statistics, though their weights learn.

    config.batch_size = 16  # Examples in one update, over all devices.
    config.batch_per_device = False  # If set, batch_size is for each device instead.
    config.micro_batches = 1  # Accumulate each batch in this many parts. BatchNorm sees one at a time.
    config.remat = False  # Compute activations again for the gradient, rather than keep them.
    config.memory_limit = ""  # For one device, as "4GiB". The two fields above are raised to meet it.

    # The length is total_step if that is set, else num_epoch passes but at least min_step steps,
    # so that a very small set still learns. A length on the command line replaces all three.
    config.total_step = 0
    config.num_epoch = 1
    config.min_step = 0

    config.learning_rate = 1e-3  # At the schedule's peak.
    config.slow = dict(layers=(), rate=1.0)  # These layers learn at this share of the rate.
    config.schedule = dict(
        name="cosine",  # cosine, polynomial, staircase or constant.
        warmup=0.1,  # The share of the run over which the rate climbs to its peak.
        final=0.0,  # The last rate, as a share of the peak.
        power=0.9,  # For polynomial.
        factor=0.9,  # A staircase multiplies the rate by this,
        period=0,  # after every so many examples. 0 means an epoch.
    )
    config.optimizer = dict(
        name="adamw",  # adamw or sgd.
        momentum=0.9,  # Also Adam's first beta.
        beta2=0.999,
        weight_decay=0.01,  # Decoupled for adamw; L2 for sgd.
        no_decay=("*.bias", "*.scale"),  # Patterns for the names of the weights that it spares.
        clip_norm=5.0,  # The largest global gradient norm. 0 turns clipping off.
        clip_value=0.0,  # The same for each element of the gradient.
    )
    config.average = dict(
        ema=0.0,  # The decay, as 0.999, of a moving average of the weights, which is then the model. 0 means none.
        best=1,  # Keep this many of the best checkpoints. The model is their mean, if that does as well on dev.
    )

    # In steps; 0 means only at the end. A new best evaluation is always saved.
    config.log_every = 50
    config.eval_every = 500
    config.checkpoint_every = 500
    config.eval_epochs = config.checkpoint_epochs = 0  # Also after every so many epochs. 0 means never.
    config.checkpoint_minutes = 15.0  # Also save when this long has passed without. 0 means never.
    config.keep_checkpoints = 3  # The latest ones, besides the best.
    config.max_minutes = 0.0  # Save and exit with status 75 after this long. 0 means no limit.
    config.profile = False  # Write a trace of five steps to profile/ in the workdir.
    config.kpis = False  # End with the two `kpis` lines that Paddle's continuous evaluation reads.
    config.max_skipped_steps = 10  # Stop after this many non-finite steps in a row.

    config.wandb = dict(project="")  # Also log to this Weights & Biases project.
    config.loader = dict(
        threads=2,  # That read and augment batches while the devices compute.
        workers=-1,  # Processes that do it for the threads. -1 means up to 8 an accelerator, and none on a CPU.
        prefetch=4,  # Batches kept ready.
    )
    config.data = dict(
        root="",  # Where to look for files whose listed paths come from another machine.
        max_unusable=0.1,  # Refuse a set, or stop a run, when more than this share can't be used.
        outage_seconds=60.0,  # Wait this long for data that has gone, then save and stop.
    )
    return config


def with_variant(config: ConfigDict, variant: str, **variants: Callable[[ConfigDict], None]) -> ConfigDict:
    """Applies the one of `variants` that `--config=FILE:variant` named, if any.

    The result is locked, so that a recipe derived from it can't misspell a field. To add one, use
    `with config.unlocked():`.
    """
    config.lock()
    if variant:
        if variant not in variants:
            raise Refusal(f"the recipe has no variant {variant!r}. {suggest(variant, variants)}")
        variants[variant](config)
    return config
