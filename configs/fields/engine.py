"""The fields that every task has."""

from common.config.declarations import Change, Code, Declarations, Field, Section
from common.config.limits import BELOW_ONE, NOT_NEGATIVE, POSITIVE, SHARE, UP_TO_ONE, one_of
from common.hardware.capacity import parse_size

FREE = Change.FREE
STEPS = Change.STEPS

FIELDS: Declarations = {
    "task": Field("", "The task that the recipe is for: asr, segmentation, or a name for your own."),
    "recipe": Field("", "Keel's recipe that this config derives from. Each sets it.", before="", change=FREE),
    "workdir": Field(
        "",
        "The run's folder or gs:// address; by default runs/RECIPE. Run again to resume.",
        (bool, "a folder"),
        change=FREE,
        private=True,
    ),
    "platform": Field("auto", "auto, cpu, gpu or tpu.", change=FREE),
    "devices": Field((), "Which of the visible devices to use, as 0,2; by default all.", change=FREE),
    "precision": Field("auto", "float32, bfloat16, or auto: bfloat16 where the accelerator has it.", change=STEPS),
    "deterministic": Field(
        False, "Make a GPU's results repeat bit for bit, which slows its steps.", before=False, change=FREE
    ),
    "seed": Field(
        0,
        "Decides the first weights, the order of the data and the augmentation.",
        (lambda seed: 0 <= seed < 2**31, "from 0 to 2147483647"),
        change=STEPS,
    ),
    "init_from_pretrained_model": Field(
        "", "Start from this model's weights; by default from random ones.", change=STEPS, private=True
    ),
    "freeze": Field((), "Layers that keep their weights and statistics, as convs,rnns.0 or backbone.", change=STEPS),
    "freeze_statistics": Field(
        (), "Layers whose BatchNorms keep their statistics, though their weights learn.", before=(), change=STEPS
    ),
    "batch_size": Field(16, "Examples in one update, over all devices.", POSITIVE, change=STEPS),
    "batch_per_device": Field(False, "Whether batch_size is for each device instead.", change=STEPS),
    "micro_batches": Field(
        1, "Accumulate each batch's gradient in this many parts. BatchNorm sees one at a time.", POSITIVE, change=STEPS
    ),
    "remat": Field(False, "Gradient checkpointing: compute activations again, rather than keep them.", change=STEPS),
    "sharding": Field(
        "none",
        "What is divided among the devices: none, optimizer (its state and the moving average), or the weights too.",
        one_of("none", "optimizer", "weights"),
        before="none",
        change=FREE,
    ),
    "memory_limit": Field(
        "",
        "The most that a step may take on one device, as 4GiB. remat, micro_batches and sharding rise to meet it.",
        (lambda text: not text or parse_size(text) > 0, "a size"),
        change=FREE,
    ),
    "total_step": Field(0, "The run's length in updates. 0 leaves it to num_epoch.", NOT_NEGATIVE, change=FREE),
    "num_epoch": Field(1, "The run's length in passes over the data.", NOT_NEGATIVE, change=FREE),
    "min_step": Field(
        0,
        "The least that num_epoch comes to, so that a very small set still learns. A length that you set replaces it.",
        NOT_NEGATIVE,
        change=FREE,
    ),
    "learning_rate": Field(1e-3, "The peak learning rate.", POSITIVE, change=STEPS),
    "log_every": Field(50, "Steps between two lines of the log. 0 means only at the end.", NOT_NEGATIVE, change=FREE),
    "eval_every": Field(500, "Steps between two evaluations. A new best is always saved.", NOT_NEGATIVE, change=FREE),
    "checkpoint_every": Field(500, "Steps between two checkpoints.", NOT_NEGATIVE, change=FREE),
    "eval_epochs": Field(0, "Also evaluate after every so many epochs. 0 means never.", NOT_NEGATIVE, change=FREE),
    "checkpoint_epochs": Field(0, "Also save after every so many epochs. 0 means never.", NOT_NEGATIVE, change=FREE),
    "checkpoint_minutes": Field(
        15.0, "Also save when this long has passed without. 0 means never.", NOT_NEGATIVE, change=FREE
    ),
    "keep_checkpoints": Field(3, "How many of the latest to keep, besides the best.", POSITIVE, change=FREE),
    "max_minutes": Field(
        0.0, "Save and exit with status 75 after this long. 0 means no limit.", NOT_NEGATIVE, change=FREE
    ),
    "profile": Field(False, "Write a trace of five steps to profile/ in the workdir.", change=FREE),
    "kpis": Field(False, "End with the two `kpis` lines that Paddle's continuous evaluation reads.", change=FREE),
    "max_skipped_steps": Field(10, "Stop after this many non-finite steps in a row.", POSITIVE, change=FREE),
    "slow": Section("A lower learning rate for some layers.", STEPS),
    "slow.layers": Field((), "The layers, by the start of their names.", before=()),
    "slow.rate": Field(1.0, "Their learning rate, as a share of the others'.", POSITIVE, before=1.0),
    "layer_decay": Section("Layer-wise learning-rate decay. It multiplies the rate that `slow` leaves.", STEPS),
    "layer_decay.rate": Field(
        1.0, "Each layer's learning rate, as a share of the next one's, such as 0.8.", UP_TO_ONE, before=1.0
    ),
    "layer_decay.layers": Field(
        (), "The layers, from the input on. By default the model's `layer_order`: a segmenter's backbone.", before=()
    ),
    "lora": Section("Low-rank adapters, for cheap fine-tuning. A run that resumes can't change them."),
    "lora.rank": Field(
        0, "Train only adapters of this rank, and the output layer. 0 trains the weights.", NOT_NEGATIVE, before=0
    ),
    "lora.alpha": Field(16.0, "An adapter's output is scaled by alpha / rank.", POSITIVE, before=16.0),
    "lora.layers": Field((), "Layers whose linear layers get adapters, named as in freeze; by default all.", before=()),
    "lora.whole": Field((), "More layers to train whole, as the output layer is.", before=()),
    "schedule": Section("The learning-rate schedule.", STEPS),
    "schedule.name": Field("cosine", "cosine, polynomial, staircase or constant."),
    "schedule.warmup": Field(0.1, "The share of the run over which the rate climbs to its peak.", BELOW_ONE),
    "schedule.final": Field(0.0, "The last rate, as a share of the peak.", SHARE),
    "schedule.power": Field(0.9, "The polynomial's power.", NOT_NEGATIVE),
    "schedule.factor": Field(0.9, "What a staircase multiplies the rate by.", SHARE),
    "schedule.period": Field(0, "Examples between two falls of a staircase. 0 means an epoch.", NOT_NEGATIVE),
    "optimizer": Section("The optimiser. One given with `use` is complete, and takes none of the other fields.", STEPS),
    "optimizer.name": Field(
        "adamw", "adamw, sgd, any other in optax or optax.contrib, or `use(function)`.", code=Code.TRAINING
    ),
    "optimizer.momentum": Field(0.9, "SGD's momentum, and Adam's first beta.", BELOW_ONE),
    "optimizer.beta2": Field(0.999, "Adam's second beta.", BELOW_ONE),
    "optimizer.weight_decay": Field(0.01, "Decoupled for adamw; L2 for sgd.", NOT_NEGATIVE),
    "optimizer.no_decay": Field(("*.bias", "*.scale"), "Patterns for the names of the weights that are not decayed."),
    "optimizer.clip_norm": Field(5.0, "The largest global gradient norm. 0 turns clipping off.", NOT_NEGATIVE),
    "optimizer.clip_value": Field(0.0, "The same for each element of the gradient.", NOT_NEGATIVE),
    "average": Section("Weight averaging.", STEPS),
    "average.ema": Field(
        0.0,
        "The decay, as 0.999, of a moving average of the weights, which is then the model. 0 means none.",
        BELOW_ONE,
        before=0.0,
    ),
    "average.best": Field(
        1,
        "Keep this many of the best checkpoints. The model is their mean, if that does as well on dev.",
        POSITIVE,
        before=1,
        change=FREE,
    ),
    "wandb": Section("Weights & Biases.", FREE),
    "wandb.project": Field("", "Also log to this Weights & Biases project.", before="", private=True),
    "loader": Section("Reading the data.", FREE),
    "loader.threads": Field(2, "Threads that read and augment batches while the devices compute.", POSITIVE),
    "loader.workers": Field(
        -1,
        "Processes that do it for the threads. Keel chooses up to 8 an accelerator, and none on a CPU.",
        (lambda workers: workers >= -1, "0 or more, or -1 to choose"),
    ),
    "loader.prefetch": Field(4, "Batches kept ready.", POSITIVE),
    "data": Section("The data.", Change.DATA),
    "data.root": Field("", "Where to find files listed under another machine's paths.", change=FREE, private=True),
    "data.max_unusable": Field(
        0.1, "Refuse a set, or stop a run, when more than this share can't be used.", SHARE, change=FREE
    ),
    "data.outage_seconds": Field(
        60.0, "Wait this long for data that has gone, then save and stop.", NOT_NEGATIVE, before=60.0, change=FREE
    ),
}
