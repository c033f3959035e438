"""The `optimizer`, `train` and `mesh` sections."""

from dataclasses import dataclass

from gptjax.config import extensions
from gptjax.config.extensible import Extensible
from gptjax.config.limits import require_within
from gptjax.system.errors import require_choice

SCHEDULES = ("cosine", "linear", "wsd", "constant")
DTYPES = ("float32", "bfloat16")
PRECISIONS = ("full", "fast")
REMATS = ("none", "matmuls", "full")
ATTENTION_KERNELS = ("auto", "plain", "blocked", "cudnn", "splash")


@dataclass(frozen=True)
class OptimizerConfig(Extensible):
    name: str = "adamw"
    """`adamw`; `muon` for the blocks' matrices, with AdamW for the rest; or an extension."""
    learning_rate: float = 1e-3
    """The schedule's peak."""
    warmup_steps: int = 100
    """Linear warmup. One that does not fit inside `train.steps` shrinks to a tenth of them."""
    schedule: str = "cosine"
    """After the warmup: `cosine`, `linear`, `wsd` (stable, then a linear decay) or `constant`."""
    decay_fraction: float = 0.4
    """For `wsd`: the share of the steps after the warmup over which the rate decays."""
    final_fraction: float = 0.1
    """The last step's learning rate, as a share of the peak."""
    weight_decay: float = 0.1
    """Decoupled decay of matrices and embeddings; never of biases or norms."""
    clip_norm: float | None = 1.0
    """The largest global norm of the gradient. Unset or 0: no clipping."""
    beta1: float = 0.9
    """Decay of Adam's mean."""
    beta2: float = 0.95
    """Decay of Adam's second moment."""
    epsilon: float = 1e-8
    """Added to the root of Adam's second moment."""
    muon_momentum: float = 0.95
    """Decay of Muon's Nesterov momentum."""
    muon_rms: float = 0.2
    """The size of Muon's updates, in learning rates. AdamW's are about 0.2, so the two can share a rate."""
    ngram_decay: float = 1.0
    """The `weight_decay` of the table of `model.ngram_length`, which would otherwise memorise the text."""

    def __post_init__(self) -> None:
        extensions.require_known("optimizer", self.name)
        require_choice("optimizer.schedule", self.schedule, SCHEDULES)
        require_within("optimizer.", self)


@dataclass(frozen=True)
class TrainConfig(Extensible):
    steps: int = 1000
    """Optimizer steps. The schedule spans them."""
    batch_size: int = 16
    """Sequences a step, over all devices."""
    microbatch_size: int | None = None
    """Sequences a device a pass, lowered to a divisor of the device's share. Unset: one that fits."""
    device_memory_gb: float | None = None
    """The memory to count on in each device. Unset: all that it has."""
    sequence_length: int | None = None
    """Tokens in a training sequence. Unset: `model.context_length`."""
    objective: str = "next_token"
    """`next_token`, or an extension."""
    z_loss: float = 0.0
    """The weight of a penalty on the squared log of the softmax's normaliser. Logged losses leave it out."""
    dtype: str = "float32"
    """`float32`, or `bfloat16` arithmetic over float32 weights."""
    precision: str = "full"
    """`full` is true float32. `fast` lets TPUs and GPUs round the inputs of float32 products."""
    deterministic: bool = False
    """Make GPU runs repeat bit for bit, at some cost in speed. CPU and TPU runs always do."""
    remat: str = "none"
    """What a block recomputes in the backward pass: `none`, all but its `matmuls` and attention, or `full`."""
    scan_layers: bool | None = None
    """Compile one block and loop over it. Unset: above 24 layers, with `remat`, or on TPUs with `fsdp`."""
    attention_kernel: str = "auto"
    """`auto`, `plain`, `blocked`, `cudnn` or `splash`."""
    attention_block: int | None = None
    """The most tokens in a block of the `blocked` and `splash` kernels. Unset: 256 and 1,024."""
    log_every: int = 10
    """Steps between lines of metrics. The first and the last step are always logged."""
    eval_every: int = 250
    """Steps between validations; 0 validates only at the end."""
    eval_tokens: int = 32_768
    """The size of the fixed windows that each validation scores."""
    final_eval_tokens: int = 10_485_760
    """The last validation covers the whole split, up to this many tokens."""
    checkpoint_every: int = 1000
    """Steps between checkpoints; 0 for none by steps. The last step is always saved."""
    checkpoint_minutes: float = 15.0
    """Also save once this long has passed since the last checkpoint; 0 for none by time."""
    keep_checkpoints: int = 2
    """How many of the latest checkpoints are kept."""
    keep_best: bool = True
    """Also save and keep the step with the lowest validation loss."""
    init_from: str | None = None
    """A model to fine-tune. Its shape and tokenizer replace the config file's. An override is applied or refused."""
    stop_after: int | None = None
    """Pause after this step. The schedule still spans `steps`."""
    sample_prompts: tuple[str, ...] = ("",)
    """The `train` command ends by continuing each of these."""
    sample_tokens: int = 100
    """The length of those samples; 0 for none."""
    wandb_project: str | None = None
    """Also log to this Weights & Biases project."""
    trainable: tuple[str, ...] = ()
    """Glob patterns over the weights' dotted names, such as `blocks.mlp.*`. The others are frozen. Unset: all train."""
    branch_from: str | None = None
    """`RUN@STEP`: go on from that step with its optimizer state and data order, under these settings."""
    keep_every: int = 0
    """Multiples of this step are saved, and never pruned; 0 for none."""
    diagnostics_every: int = 0
    """Steps between diagnostics for each layer, logged as `layers`; 0 for none."""
    skip_spikes: float | None = None
    """Skip an update whose loss or gradient norm lies this many deviations above its recent values. Try 6."""
    eval_tasks: tuple[str, ...] = ()
    """Tasks of lm-evaluation-harness to run at each validation: names, or YAML files."""
    sample_every: int = 0
    """Steps between samples of `sample_prompts` in the metrics; 0 for none."""
    eval_tasks_limit: int | None = None
    """Only so many examples of each of `eval_tasks`. Unset: all."""
    lora_rank: int | None = None
    """LoRA: each matrix of `init_from` that `trainable` names trains two factors of this rank. Unset or 0: off."""
    lora_alpha: float = 32.0
    """The product of LoRA's factors is multiplied by `lora_alpha / lora_rank`."""
    epochs: float | None = None
    """So many passes over the training data. It takes the place of `steps`."""
    minutes: float | None = None
    """So long on this machine, all told. It takes the place of `steps`, and decides what a config leaves `auto`."""

    def __post_init__(self) -> None:
        require_within("train.", self)
        extensions.require_known("objective", self.objective)
        require_choice("train.dtype", self.dtype, DTYPES)
        require_choice("train.precision", self.precision, PRECISIONS)
        require_choice("train.remat", self.remat, REMATS)
        require_choice("train.attention_kernel", self.attention_kernel, ATTENTION_KERNELS)


@dataclass(frozen=True)
class MeshConfig:
    data: int | None = None
    """Devices that split the batch and each hold every weight. Unset: all that are left."""
    fsdp: int | None = None
    """Devices that split the batch and the weights. Unset: as few as hold the weights comfortably."""
    tensor: int | None = None
    """Devices that split each layer's heads and hidden units. Unset: 1."""

    def __post_init__(self) -> None:
        require_within("mesh.", self)
