"""One encoder on the device: in pieces of its own batch size, at its own precision."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F

from shardencode.encoders.contract import Facts, LoadedEncoder
from shardencode.errors import Error, encoder_bug
from shardencode.pipeline.runtime.device import Device
from shardencode.pipeline.runtime.halving import Halving
from shardencode.wording import some

Inputs = dict[str | None, Any]  # By the names that `prepare` gave.

_WAY_OUT = "Check its keys, its code and the device"


class EncoderFailed(Error):
    """An encoder raised an exception that is not ours. That is the `__cause__`."""


def piece_size(facts: Facts, batch_size: int, device_type: str) -> int:
    own = facts.settings.batch_size or (device_type == "cpu" and facts.cpu_batch_size)
    return min(own or batch_size, batch_size)


def load(facts: Facts, device: Device) -> LoadedEncoder:
    name = facts.name
    try:
        return facts.settings.adapted(facts, facts.settings.load(facts, device.torch))
    except Error:
        raise
    except torch.OutOfMemoryError:
        raise Error(f"the model of encoders.{name} does not fit on {device.name}. Use a larger GPU.") from None
    except Exception as error:
        raise encoder_bug(f"encoders.{name}", "loading", error, _WAY_OUT) from None


@dataclass(kw_only=True)
class Runner:
    """Call it with a batch that is on the device. It gives the wanted outputs in the dtypes that are stored."""

    facts: Facts  # Of the encoder.
    encoder: LoadedEncoder  # On the device.
    encode: Callable[[Any], Any]  # The encoder's `encode`, or what stands in for it.
    wanted: Collection[str]  # The outputs to give.
    size: int  # Of a piece, until memory runs out.
    precision: str  # Not `auto`.
    device: Device  # Where the encoder is.
    beat: Callable[[], None] = lambda: None  # Called after each piece.
    is_padded: bool = False  # Short pieces are filled up, so that torch.compile sees one shape.
    is_fused: bool = False  # `encode` is the fused path.

    @property
    def name(self) -> str:
        return self.facts.name

    @cached_property
    def _halving(self) -> Halving:
        return Halving(f"encoders.{self.name}", self.device, self.size, self.is_padded, self.facts.memory_advice)

    def limit(self, size: int) -> None:
        """No batch will be larger than this, so no piece is padded past it."""
        self._halving.size = min(self._halving.size, size)

    def __call__(self, inputs: Inputs, keys: list[str]) -> dict[str, torch.Tensor]:
        def encode(rows: slice) -> dict[str, torch.Tensor]:
            try:
                piece = self._piece({part: value[rows] for part, value in inputs.items()}, len(keys[rows]))
            except (Error, torch.OutOfMemoryError):
                raise
            except Exception as error:
                self.device.raise_if_lost(error)
                bug = encoder_bug(f"encoders.{self.name}", f"the batch from {keys[rows.start]}", error, _WAY_OUT)
                raise EncoderFailed(*bug.args) from error
            self.beat()
            return piece

        pieces = self._halving.map(encode, len(keys))
        if not pieces[1:]:
            return pieces[0]
        counted = self.facts.settings.row_counts()
        if any(len({p[out].shape[1:] for p in pieces}) > 1 for out in self.wanted if out not in counted):
            raise Error(
                f"encoders.{self.name} returned two shapes for inputs of one shape, whose batch was cut into pieces.\n"
                f"Set run.batch_size = {self._halving.size}, so that each piece is a batch."
            )
        return {out: (_joined if out in counted else torch.cat)([p[out] for p in pieces]) for out in self.wanted}

    def _piece(self, inputs: Inputs, count: int) -> dict[str, torch.Tensor]:
        rows = self._halving.size if self.is_padded else count
        if self.is_padded:  # Always a fresh tensor, because torch.compile tells a view from its base.
            inputs = {part: _padded(value, rows - count) for part, value in inputs.items()}
        is_usual = self.is_fused and rows == self._halving.size and not self.facts.settings.varying_axes()
        with self.device.computing(self.precision, is_fused=self.is_fused, is_usual=is_usual):
            result = self.encode(inputs.get(None, inputs))
        outputs = result if isinstance(result, Mapping) else {self.facts.settings.outputs[0]: result}
        return {out: self._stored(out, outputs, rows)[:count] for out in self.wanted}

    def _stored(self, out: str, outputs: Mapping[str, Any], rows: int) -> torch.Tensor:
        if out not in outputs:
            raise Error(f"encoders.{self.name} returned {some(outputs)}, and not {out}. List those in its `outputs`.")
        value = torch.as_tensor(outputs[out]) if isinstance(outputs[out], np.ndarray) else outputs[out]
        if not isinstance(value, torch.Tensor) or not value.ndim or len(value) != rows:
            got = f"the shape {tuple(value.shape)}" if isinstance(value, torch.Tensor) else f"a {type(value).__name__}"
            raise Error(
                f"encoders.{self.name} returned {got} as {out}. It must be a tensor with a row a sample: {rows}."
            )
        if value.is_floating_point():  # Integers are narrowed on the host, where a misfit can be seen.
            dtype = self.facts.settings.dtype or ""
            is_kept = value.dtype == torch.float64 or (self.facts.settings.keeps_dtype and not dtype)
            natural = value.dtype if is_kept else torch.float32
            value = value.to(getattr(torch, dtype) if "float" in dtype else natural)
        if self.facts.settings.is_opaque:  # It may write its next result into the same tensor.
            return self.device.clone(value)
        return value.contiguous()


def _joined(pieces: list[torch.Tensor]) -> torch.Tensor:
    """For an output that is cut to length later, each piece may have only the rows that its own samples need."""
    longest = max(piece.shape[1] for piece in pieces)
    return torch.cat([F.pad(piece, (0, 0) * (piece.ndim - 2) + (0, longest - piece.shape[1])) for piece in pieces])


def _padded(value: Any, extra: int) -> Any:
    if isinstance(value, torch.Tensor):
        return torch.cat([value, value[-1:].expand(extra, *value.shape[1:])])
    return value + value[-1:] * extra
