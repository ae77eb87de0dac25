"""The fourth stage: a batch through every encoder. Nothing here waits for the device."""

import contextlib
import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from shardencode.encoders.base import Encoder
from shardencode.errors import Error, some
from shardencode.job import Job
from shardencode.pipeline.device import Device
from shardencode.pipeline.events import Batch, Encoded
from shardencode.pipeline.preparing import SameAs, encoder_bug
from shardencode.pixels import Deferred
from shardencode.sample import weigh

log = logging.getLogger(__name__)

_WAY_OUT = "Check its keys, its code and the device"


class Encoding:
    def __init__(self, job: Job, device: Device, beat: Callable[[], None]) -> None:
        self._device = device
        self._runners = [_Runner(job, name, device, beat) for name in job.encoders]
        self._size = job.run.batch_size

    def __call__(self, batch: Batch) -> list[Encoded]:
        """In one piece, unless the batch's inputs and outputs do not fit on the device."""
        pieces: list[Encoded] = []
        with self._device.explained():
            while (done := sum(len(piece.keys) for piece in pieces)) < len(batch.keys):
                with contextlib.suppress(torch.OutOfMemoryError):
                    pieces.append(self._encode(_rows(batch, slice(done, done + self._size))))
                    continue
                self._size = _halved(min(self._size, len(batch.keys) - done), "the batch", self._device)
        return pieces

    @torch.inference_mode()
    def _encode(self, batch: Batch) -> Encoded:
        self._device.begin_batch()
        outputs: dict[str, torch.Tensor] = {}
        on_device = {column: self._copy_in(value) for column, value in batch.inputs.items()}
        inputs = {c: on_device[v.column] if isinstance(v, SameAs) else v for c, v in on_device.items()}
        for runner in self._runners:
            outputs |= runner(
                {part: value for (name, part), value in inputs.items() if name == runner.name}, batch.keys
            )
        copies, wait = self._device.copy_out(outputs)
        nbytes = sum(tensor.nbytes for tensor in copies.values()) + weigh(batch.values)
        return Encoded(batch.keys, batch.values, batch.position, copies, self._device.explained()(wait), nbytes)

    def _copy_in(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return self._device.copy_in(value)
        if isinstance(value, list) and isinstance(value[0], Deferred):
            copies = ((self._device.copy_in(item.image), item.pixels) for item in value)
            return torch.stack([pixels.apply_on_device(image) if pixels else image for image, pixels in copies])
        return value


class _Runner:
    """One encoder, in pieces of its own batch size, at its own precision."""

    def __init__(self, job: Job, name: str, device: Device, beat: Callable[[], None]) -> None:
        self.name, self._device, self._beat = name, device, beat
        self._encoder: Encoder = job.encoders[name]
        encoder, wanted = self._encoder, job.wanted(name)
        self._wanted = wanted | {length for out, length in encoder._row_counts().items() if out in wanted}
        self._wanted |= {"length"} if "states" in wanted and "length" in encoder.outputs else set()
        self._precision = encoder._precision_on(device.torch.type)
        self._may_reuse = name in job.code_hashes
        own_size = encoder.batch_size or (device.torch.type == "cpu" and encoder._cpu_batch_size())
        self._size = min(own_size or job.run.batch_size, job.run.batch_size)
        try:
            encoder.load(device.torch)
        except Error:
            raise
        except torch.OutOfMemoryError:
            raise Error(f"the model of encoders.{name} does not fit on {device.name}. Use a larger GPU.") from None
        except Exception as error:
            raise encoder_bug(f"encoders.{name}", "loading", error, _WAY_OUT) from None
        # Trimmed text has another shape in every batch.
        self._is_compiled = job.run.compile and not encoder._row_counts()
        self._encode = torch.compile(encoder.encode, dynamic=False) if self._is_compiled else encoder.encode
        beat()

    def __call__(self, inputs: dict[str | None, Any], keys: list[str]) -> dict[str, torch.Tensor]:
        pieces: list[dict[str, torch.Tensor]] = []
        done = 0
        while done < len(keys):
            count = min(self._size, len(keys) - done)
            try:
                pieces.append(self._piece({part: value[done : done + count] for part, value in inputs.items()}, count))
                done += count
                self._beat()
                continue
            except torch.OutOfMemoryError:
                pass  # Dealt with below, where the traceback no longer holds the failed attempt's tensors.
            except Error:
                raise
            except Exception as error:
                raise encoder_bug(f"encoders.{self.name}", f"the batch from {keys[done]}", error, _WAY_OUT) from None
            self._size = _halved(self._size if self._is_compiled else count, f"encoders.{self.name}", self._device)
        joined = {out: torch.cat([p[out] for p in pieces]) for out in self._wanted} if pieces[1:] else pieces[0]
        return {f"{self.name}.{out}": tensor for out, tensor in joined.items()}

    def _piece(self, inputs: dict[str | None, Any], count: int) -> dict[str, torch.Tensor]:
        rows = self._size if self._is_compiled else count
        if self._is_compiled:  # Always a fresh tensor of one shape, and so one compilation.
            inputs = {part: _padded(value, rows - count) for part, value in inputs.items()}
        with self._device.computing(self._precision):
            result = self._encode(inputs.get(None, inputs))
        outputs = result if isinstance(result, Mapping) else {self._encoder.outputs[0]: result}
        return {out: self._stored(out, outputs, rows)[:count] for out in self._wanted}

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
            dtype = self._encoder.dtype or ""
            natural = torch.float64 if value.dtype == torch.float64 else torch.float32
            value = value.to(getattr(torch, dtype) if dtype.startswith("float") else natural)
        # A user's encoder may write its next result into the same tensor.
        return value.clone(memory_format=torch.contiguous_format) if self._may_reuse else value.contiguous()


def _halved(failed: int, who: str, device: Device) -> int:
    if failed == 1:
        raise Error(
            f"{who} runs out of memory on {device.name} with a single sample.\n"
            "Lower the resolution or the precision, or run.batch_size."
        )
    device.free_memory()
    log.warning("%s ran out of memory, and goes on %d samples at a time", who, failed // 2)
    return failed // 2


def _rows(batch: Batch, rows: slice) -> Batch:
    inputs = {column: value if isinstance(value, SameAs) else value[rows] for column, value in batch.inputs.items()}
    return replace(batch, keys=batch.keys[rows], values=batch.values[rows], inputs=inputs)


def _padded(value: Any, extra: int) -> Any:
    if isinstance(value, torch.Tensor):
        return torch.cat([value, value[-1:].expand(extra, *value.shape[1:])])
    return value + value[-1:] * extra
