"""The contract between an encoder and the rest of shardencode. An encoder goes through three stages.

    EncoderSettings   its table in the job file        made when the job is read
    Facts             what its model's files say       made by `examine`, without torch
    LoadedEncoder     its weights on a device          made by `load`, in a rank

Code outside this package uses only what is declared here, and knows no output by its name.
"""

from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from shardencode.encoders.file_choice import ModelRequest
from shardencode.encoders.model_files import ModelFiles
from shardencode.encoders.sharing import Networks
from shardencode.media.kinds import MediaKeys
from shardencode.media.pixels import Pixels
from shardencode.media.reads import ANYTHING, Read
from shardencode.options import Options, attached, option, recipe_of
from shardencode.sample import Dtype, Sample

if TYPE_CHECKING:
    import torch

Precision = Literal["auto", "fp32", "tf32", "fp16", "bf16"]
OutputDtype = Literal[Dtype, "bfloat16", "q8"]
Results = dict[str, "torch.Tensor"]
Fetch = Callable[[str, ModelRequest], ModelFiles]  # Takes the key that names the files.

NOT_FINITE = -(2**63)  # What an integer output holds in place of NaN.
PRECISION_SYNONYMS = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}
DTYPE_SYNONYMS = {"fp16": "float16", "fp32": "float32", "fp64": "float64", "bf16": "bfloat16"}


class EncoderSettings(Options):
    """An [encoders.NAME] table. A subclass adds its keys, and writes `load`."""

    precision: Precision = option(default="auto", synonyms=PRECISION_SYNONYMS)  # Of the computation.
    dtype: OutputDtype | None = option(default=None, synonyms=DTYPE_SYNONYMS)  # Of what is stored.
    batch_size: int | None = option(default=None, recipe=False, minimum=1)  # If smaller than the run's.

    findings: Any = attached()  # What `discover` gave.

    outputs: ClassVar[tuple[str, ...]]  # The names of what `encode` gives. The first is the main one.
    integer_outputs: ClassVar[tuple[str, ...]] = ()  # Those that a float `dtype` leaves alone.
    needs_gpu: ClassVar[bool] = True  # A job in which no encoder does runs on the CPU.
    is_opaque: ClassVar[bool] = False  # It is a user's code, of which nothing may be assumed.
    must_discover: ClassVar[bool] = False  # Its outputs are known only once it has its `findings`.
    keeps_dtype: ClassVar[bool] = False  # Without a `dtype`, floats are stored as computed and not as float32.
    may_settle_input: ClassVar[bool] = False  # Its facts may have a `usual_input`.

    @property
    def table(self) -> Any:
        """The dataclass whose fields are the table's keys."""
        return self

    def reads(self) -> tuple[Read, ...]:
        """All that `prepare` takes from a sample. Samples that agree in these may be given each other's values."""
        return (ANYTHING,)

    def for_input(self, input: MediaKeys, kind: str) -> "EncoderSettings":
        """These settings in a job that has this [input], and whose samples' own files are of that kind."""
        return self

    @property
    def leader(self) -> str | None:
        """The encoder whose view this one takes. That is built and examined first."""
        return None

    def led_by(self, leader: "EncoderSettings") -> "EncoderSettings":
        """These settings, with what they take from that one's."""
        return self

    def discover(self, fetch: Fetch) -> Any:
        """For one that `must_discover`. The job is then built again with the result."""

    def beside(self, others: Collection["EncoderSettings"]) -> "EncoderSettings":
        """These settings, with what they take from the `findings` of the job's encoders."""
        return self

    def recipe(self, *, defaults: bool = False) -> dict[str, Any]:
        """The keys that change values; with `defaults`, what a recipe that lacks them means."""
        return recipe_of(self.table, self.where, defaults=defaults)

    def downloaded(self) -> dict[str, str]:
        """Once it is loaded, the hashes of the weights that it has fetched for itself, by file name."""
        return {}

    def usual_outputs(self) -> tuple[str, ...]:
        """What is stored when the job has no [output.fields]."""
        return self.outputs[:1]

    def row_counts(self) -> dict[str, str]:
        """Outputs that are cut to length, each with the output that holds a sample's length."""
        return {}

    def varying_axes(self) -> Mapping[str, tuple[int, ...]]:
        """Outputs whose shape differs from sample to sample, each with the axes that do."""
        return dict.fromkeys(self.row_counts(), (0,))

    def model_requests(self) -> dict[str, ModelRequest]:
        """The files to fetch, by the key that names them."""
        return {}

    def examine(self, facts: "Facts") -> "Facts":
        """Read `facts.files`, refuse what does not fit, and return the facts with what was found."""
        return facts

    def warn_of(self, facts: "Facts", others: Collection["Facts"]) -> None:
        """Once all of a job's encoders are examined, log what is probably a mistake in their combination."""

    def load(self, facts: "Facts", device: "torch.device") -> "LoadedEncoder":
        raise NotImplementedError

    def adapted(self, facts: "Facts", loaded: "LoadedEncoder") -> "LoadedEncoder":
        """What `load` gave, for the kind of media that it is to read."""
        return loaded

    def load_decoder(self, facts: "Facts") -> "Callable[[torch.Tensor], torch.Tensor] | None":
        """For the report, on the CPU: from one sample's main output to 3 x H x W or 3 x T x H x W in [0, 1]."""
        return None


@dataclass(frozen=True)
class Saving:
    """How an output could be stored in fewer bytes. The dry run suggests it."""

    settings: Mapping[str, str]  # The keys that do it, as `--set` takes them.
    item_bytes: int  # Of each value, afterwards.
    row_count: str | None = None  # The output that holds how many of a sample's rows would be kept, if not all.


@dataclass(frozen=True, kw_only=True)
class Facts:
    """All that is known of an encoder before it is loaded. `examine` is given the first five."""

    name: str  # In the job.
    settings: EncoderSettings  # As they were written.
    stored: frozenset[str]  # The outputs that the job stores.
    files: Mapping[str, ModelFiles]  # What `model_requests` asked for.
    leader: "Facts | None" = None  # Those of `settings.leader`.
    networks: Networks = field(default_factory=Networks)  # The job's, for `shared`.

    details: Mapping[str, Any] = field(default_factory=dict)  # What `examine` found for its own `load`.
    decided: Mapping[str, Any] = field(default_factory=dict)  # Keys that the model settles, for the recipe.
    published: Mapping[str, Any] = field(default_factory=dict)  # For the manifest, where a trainer finds it.
    pixels: Pixels | None = None  # Its view, if it leaves resizing to `Sample.pixels`.
    usual_input: Mapping[str, Any] = field(default_factory=dict)  # The `fps` and `frames` that it is trained on.
    memory_advice: str = ""  # A sentence for when one sample does not fit on the device.
    has_empty_prompt: bool = False  # Its outputs for an empty caption are stored once, for guidance.
    gpu_precision: Precision = "tf32"  # What `auto` means on a GPU.
    has_weights_in_precision: bool = False  # Or else they are fp32, and autocast converts them.
    cpu_batch_size: int | None = None  # Where a small batch is faster on a CPU.
    savings: Mapping[str, Saving] = field(default_factory=dict)  # By output.
    is_fusable: bool = False  # `load` gives a `FusableEncoder`.

    def precision_on(self, device_type: str) -> Precision:
        if self.settings.precision != "auto":
            return self.settings.precision
        if device_type != "cuda":
            return "fp32"
        import torch

        lacks_bf16 = torch.cuda.is_available() and not torch.cuda.is_bf16_supported(including_emulation=False)
        return "tf32" if self.gpu_precision == "bf16" and lacks_bf16 else self.gpu_precision

    def shared(self, changes: Hashable, device: "torch.device", load: Callable[[], Any]) -> Any:
        """What `load` gives, unless an encoder of this type has loaded the same files with the same `changes`."""
        key = (type(self.settings).__name__, self.files["model"].sha256, changes, device)
        return self.networks.get(self.name, key, load)

    def gpu_weight_bytes(self) -> int:
        """What the weights that `shared` has loaded, on any device, would take on a GPU that has bf16."""
        precision = self.gpu_precision if self.settings.precision == "auto" else self.settings.precision
        is_half = self.has_weights_in_precision and precision in ("fp16", "bf16")
        return self.networks.weight_counts[self.name] * (2 if is_half else 4)

    def needed(self) -> set[str]:
        """The stored outputs, and those that count their rows."""
        counts = {out: saving.row_count for out, saving in self.savings.items()} | self.settings.row_counts()
        return {*self.stored, *(count for out, count in counts.items() if count and out in self.stored)}


class LoadedEncoder:
    """An encoder that is ready to work. `prepare` and `encode` are those of the public `Encoder`."""

    def prepare(self, sample: Sample) -> Any:
        """One sample's input. Runs in a worker process, and must not use the GPU."""
        raise NotImplementedError

    def prepare_empty_prompt(self, sample: Sample) -> Any:
        """For an encoder that `has_empty_prompt`. Every caption of this sample is empty."""
        return self.prepare(sample)

    def encode(self, batch: Any) -> Any:
        """A tensor with a row a sample, or a dict of them. Reading a tensor's value here makes the GPU wait."""
        raise NotImplementedError


class FusableEncoder(LoadedEncoder):
    """One that also has a fused path. `encode` is the plain path. Both give `compared`, stored or not."""

    compared: ClassVar[tuple[str, ...]]  # The results that `distance` needs.

    def fuse(self, precision: str) -> None:
        """It raises where there is no Triton, or there are no kernels for this model."""
        raise NotImplementedError

    def encode_fused(self, batch: Any) -> Results:
        raise NotImplementedError

    def distance(self, ours: Results, reference: Results) -> "torch.Tensor":
        """For each sample, a relative error that is small for rounding, and large for anything else."""
        raise NotImplementedError

    def inputs_of(self, pixels: "torch.Tensor") -> dict[str | None, Any]:
        """A batch of these pixels, by the names that `prepare` gives."""
        return {None: pixels}
