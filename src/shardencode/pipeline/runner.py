"""One encoder on the device: in pieces of its own batch size, at its own precision."""

import logging
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from shardencode.encoders.base import Encoder
from shardencode.errors import Error, some
from shardencode.pipeline.device import Device
from shardencode.pipeline.preparing import encoder_bug

log = logging.getLogger(__name__)

Inputs = dict[str | None, Any]  # By the names that `prepare` gave.

_WAY_OUT = "Check its keys, its code and the device"


class EncoderFailed(Error):
    """An encoder raised an exception that is not ours. That is the `__cause__`."""


def piece_size(encoder: Encoder, batch_size: int, device_type: str) -> int:
    own = encoder.batch_size or (device_type == "cpu" and encoder._cpu_batch_size())
    return min(own or batch_size, batch_size)


def load(name: str, encoder: Encoder, device: Device) -> None:
    try:
        encoder.load(device.torch)
    except Error:
        raise
    except torch.OutOfMemoryError:
        raise Error(f"the model of encoders.{name} does not fit on {device.name}. Use a larger GPU.") from None
    except Exception as error:
        raise encoder_bug(f"encoders.{name}", "loading", error, _WAY_OUT) from None


@dataclass(kw_only=True)
class Runner:
    """Call it with a batch that is on the device. It gives the wanted outputs in the dtypes that are stored."""

    name: str  # The encoder's, in the job.
    encoder: Encoder  # Loaded.
    encode: Callable[[Any], Any]  # The encoder's `encode`, or what stands in for it.
    wanted: Collection[str]  # The outputs to give.
    size: int  # Of a piece. It is halved when memory runs out.
    precision: str  # Not `auto`.
    device: Device  # Where the encoder is.
    beat: Callable[[], None] = lambda: None  # Called after each piece.
    has_one_shape: bool = False  # Short pieces are padded, so that kernels are compiled or chosen once.
    is_fused: bool = False  # `encode` is the fused path.
    may_reuse: bool = False  # A user's encoder may write its next result into the same tensor.

    def __call__(self, inputs: Inputs, keys: list[str]) -> dict[str, torch.Tensor]:
        pieces: list[dict[str, torch.Tensor]] = []
        done = 0
        while done < len(keys):
            count = min(self.size, len(keys) - done)
            try:
                pieces.append(self._piece({part: value[done : done + count] for part, value in inputs.items()}, count))
                done += count
                self.beat()
                continue
            except torch.OutOfMemoryError:
                pass  # Dealt with below, where the traceback no longer holds the failed attempt's tensors.
            except Error:
                raise
            except Exception as error:
                bug = encoder_bug(f"encoders.{self.name}", f"the batch from {keys[done]}", error, _WAY_OUT)
                raise EncoderFailed(*bug.args) from error
            self.size = halved(self.size if self.has_one_shape else count, f"encoders.{self.name}", self.device)
        return {out: torch.cat([piece[out] for piece in pieces]) for out in self.wanted} if pieces[1:] else pieces[0]

    def _piece(self, inputs: Inputs, count: int) -> dict[str, torch.Tensor]:
        rows = self.size if self.has_one_shape else count
        if self.has_one_shape:  # Always a fresh tensor, because torch.compile tells a view from its base.
            inputs = {part: _padded(value, rows - count) for part, value in inputs.items()}
        with self.device.computing(self.precision, is_fused=self.is_fused):
            result = self.encode(inputs.get(None, inputs))
        outputs = result if isinstance(result, Mapping) else {self.encoder.outputs[0]: result}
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
            dtype = self.encoder.dtype or ""
            natural = torch.float64 if value.dtype == torch.float64 else torch.float32
            value = value.to(getattr(torch, dtype) if dtype.startswith("float") else natural)
        return value.clone(memory_format=torch.contiguous_format) if self.may_reuse else value.contiguous()


def halved(failed: int, who: str, device: Device) -> int:
    if failed == 1:
        raise Error(
            f"{who} runs out of memory on {device.name} with a single sample.\n"
            "Lower the resolution or the precision, or run.batch_size."
        )
    device.free_memory()
    log.warning("%s ran out of memory, and goes on %d samples at a time", who, failed // 2)
    return failed // 2


def _padded(value: Any, extra: int) -> Any:
    if isinstance(value, torch.Tensor):
        return torch.cat([value, value[-1:].expand(extra, *value.shape[1:])])
    return value + value[-1:] * extra
