"""The fourth stage: a batch through every encoder. Nothing here waits for the device."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

from shardencode.job import Job
from shardencode.pipeline.device import Device, find_device, open_device
from shardencode.pipeline.events import Batch, Encoded
from shardencode.pipeline.kernels.choice import choose_fused
from shardencode.pipeline.kernels.fused_path import FusedPath, ShardKernels
from shardencode.pipeline.preparing import SameAs
from shardencode.pipeline.runner import Runner, halved, load, piece_size
from shardencode.pixels import Deferred


def open_encoding(job: Job, local_rank: int, was_given_gpu: bool, beat: Callable[[], None]) -> "Encoding":
    """The self-check runs before this process takes the GPU, because some are set to admit only one."""
    found = find_device(job.run.device if job.needs_gpu else "cpu", local_rank, was_given_gpu)
    limits = choose_fused(job, found, beat)
    device = open_device(found, bool(limits) if job.run.copy_stream is None else job.run.copy_stream)
    return Encoding(job, device, beat, limits)


class Encoding:
    """For each shard: `begin_shard`, a call for each batch, and `end_shard`."""

    def __init__(
        self, job: Job, device: Device, beat: Callable[[], None], limits: Mapping[str, float] | None = None
    ) -> None:
        """`limits` has the encoders that take the fused path, each with the distance that its spot checks allow."""
        self.device = device
        self._plain = {name: _plain_runner(job, name, device, beat) for name in job.encoders}
        self._fused = FusedPath(self._plain, limits or {}, is_required=job.run.kernels == "fused")
        self._size = job.run.batch_size
        self.begin_shard()

    def begin_shard(self) -> ShardKernels:
        self._shard = ShardKernels(self._fused, list(self._plain))
        return self._shard

    def __call__(self, batch: Batch) -> list[Encoded]:
        """In one piece, unless the batch's inputs and outputs do not fit on the device."""
        pieces: list[Encoded] = []
        with self.device.explained():
            while (done := sum(len(piece.keys) for piece in pieces)) < len(batch.keys):
                with contextlib.suppress(torch.OutOfMemoryError):
                    pieces.append(self._encode(_rows(batch, slice(done, done + self._size))))
                    continue
                self._size = halved(min(self._size, len(batch.keys) - done), "the batch", self.device)
        return pieces

    def end_shard(self) -> None:
        with self.device.explained(), torch.inference_mode():
            self._shard.check_latest()

    @torch.inference_mode()
    def _encode(self, batch: Batch) -> Encoded:
        self.device.begin_batch()
        outputs: dict[str, torch.Tensor] = {}
        on_device = {column: self._copy_in(value) for column, value in batch.inputs.items()}
        inputs = {c: on_device[v.column] if isinstance(v, SameAs) else v for c, v in on_device.items()}
        for name, plain in self._plain.items():
            own = {part: value for (owner, part), value in inputs.items() if owner == name}
            results = self._shard.encode_fused(name, own, batch.keys) or plain(own, batch.keys)
            outputs |= {f"{name}.{out}": results[out] for out in plain.wanted}
        copies, wait = self.device.copy_out(outputs)
        nbytes = sum(tensor.nbytes for tensor in copies.values()) + batch.value_bytes
        return Encoded(batch.keys, batch.values, batch.position, copies, self.device.explained()(wait), nbytes)

    def _copy_in(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return self.device.copy_in(value)
        if isinstance(value, list) and isinstance(value[0], Deferred):
            copies = ((self.device.copy_in(item.image), item.pixels) for item in value)
            return torch.stack([pixels.apply_on_device(image) if pixels else image for image, pixels in copies])
        return value


def _plain_runner(job: Job, name: str, device: Device, beat: Callable[[], None]) -> Runner:
    encoder, stored = job.encoders[name], job.wanted(name)
    wanted = stored | {length for out, length in encoder._row_counts().items() if out in stored}
    wanted |= {"length"} if "states" in stored and "length" in encoder.outputs else set()
    load(name, encoder, device)
    beat()
    is_compiled = job.run.compile and not encoder._row_counts()  # Trimmed text has another shape in every batch.
    return Runner(
        name=name,
        encoder=encoder,
        encode=torch.compile(encoder.encode, dynamic=False) if is_compiled else encoder.encode,
        wanted=wanted,
        size=piece_size(encoder, job.run.batch_size, device.torch.type),
        precision=encoder._precision_on(device.torch.type),
        device=device,
        beat=beat,
        has_one_shape=is_compiled,
        may_reuse=name in job.code_hashes,
    )


def _rows(batch: Batch, rows: slice) -> Batch:
    inputs = {column: value if isinstance(value, SameAs) else value[rows] for column, value in batch.inputs.items()}
    return replace(batch, keys=batch.keys[rows], values=batch.values[rows], inputs=inputs)
