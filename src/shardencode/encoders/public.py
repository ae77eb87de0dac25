"""`shardencode.Encoder`, which users subclass. It has no other members, so that any name is free for theirs."""

import dataclasses
from typing import TYPE_CHECKING, Any, ClassVar, dataclass_transform

from shardencode.encoders.contract import DTYPE_SYNONYMS, PRECISION_SYNONYMS, OutputDtype, Precision
from shardencode.errors import UsageError
from shardencode.options import option
from shardencode.sample import Sample

if TYPE_CHECKING:
    import torch


@dataclass_transform(kw_only_default=True, field_specifiers=(option, dataclasses.field))
class _Keys:
    """Makes each subclass a dataclass. It is not frozen, because `load` keeps the model on it."""

    def __init_subclass__(cls) -> None:
        if "__init__" in vars(cls):
            raise UsageError(
                f"{cls.__name__} defines __init__. Declare its settings as annotated attributes "
                "(`size: int = 224`), and build its model in load()."
            )
        dataclasses.dataclass(kw_only=True, eq=False)(cls)

    def check(self, where: str) -> None:
        """Called when the job is read, with the name of the encoder's table."""


class Encoder(_Keys):
    """Subclass this and write `prepare` and `encode`. Annotated attributes become keys of the job file."""

    precision: Precision = option(default="auto", synonyms=PRECISION_SYNONYMS)  # Of the computation.
    dtype: OutputDtype | None = option(default=None, synonyms=DTYPE_SYNONYMS)  # Of what is stored.
    batch_size: int | None = option(default=None, recipe=False, minimum=1)  # If smaller than the run's.

    outputs: ClassVar[tuple[str, ...]] = ("features",)  # The names of what `encode` returns.
    reads: ClassVar[tuple[str, ...] | None] = None  # Kinds such as "image", and fields. Left out, it may read anything.

    def load(self, device: "torch.device") -> None:
        """Build the model on `device`. Called once, before the first `prepare`."""

    def prepare(self, sample: Sample) -> Any:
        """One sample's input: an array, or a dict of values. Runs in a worker process, and must not use the GPU."""
        raise NotImplementedError(f"{type(self).__name__} needs a prepare(sample) method")

    def encode(self, batch: Any) -> Any:
        """A tensor with a row a sample, or a dict of them named as in `outputs`.

        In `batch`, the arrays that `prepare` returned are stacked on the device, and other values are lists.
        Samples share a batch only if their arrays have the same shapes.
        """
        raise NotImplementedError(f"{type(self).__name__} needs an encode(batch) method")
