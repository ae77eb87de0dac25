"""The fourth stage: a batch through every encoder. Nothing here waits for the device."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from shardencode.encoders.contract import Facts
from shardencode.media.pixels import Deferred
from shardencode.options import RunOptions
from shardencode.pipeline.events import Batch, Encoded
from shardencode.pipeline.fused.choice import choose_fused
from shardencode.pipeline.fused.spot_checks import FusedPath, ShardKernels
from shardencode.pipeline.runner import Runner, load, piece_size
from shardencode.pipeline.runtime.device import Device, find_device, open_device
from shardencode.pipeline.runtime.halving import Halving
from shardencode.pipeline.stages.preparing import SameAs
from shardencode.planning.decisions import decide
from shardencode.planning.setup import Setup


def open_encoding(setup: Setup, local_rank: int, was_given_gpu: bool, beat: Callable[[], None]) -> "Encoding":
    """The self-check runs before this process takes the GPU, because some are set to admit only one."""
    job = setup.job
    found = find_device(job.run.device if job.needs_gpu else "cpu", local_rank, was_given_gpu)
    encoders = {facts.settings.where: facts for facts in setup.encoders.values()}
    precisions = {f"{where}.precision": facts.precision_on(found.type) for where, facts in encoders.items()}
    decide(setup.ledger, setup.manifest, "precision", precisions)
    limits, withdrawal = choose_fused(setup, found, beat)
    device = open_device(found, bool(limits) if job.run.copy_stream is None else job.run.copy_stream)
    if limits and withdrawal:
        device.on_loss = withdrawal.record
        if found.type == "cuda":
            withdrawal.record_an_abort()
    encoding = Encoding(setup, device, beat, limits)
    for where, facts in encoders.items():
        weights = {f"{where}.model/{name}": sha256 for name, sha256 in facts.settings.downloaded().items()}
        decide(setup.ledger, setup.manifest, where, weights)
    return encoding


class Encoding:
    """For each shard: `begin_shard`, a call for each batch, and `end_shard`."""

    def __init__(
        self, setup: Setup, device: Device, beat: Callable[[], None], limits: Mapping[str, float] | None = None
    ) -> None:
        """`limits` has the encoders that take the fused path, each with the distance that its spot checks allow."""
        self.device, run = device, setup.job.run
        self._plain = {name: _plain_runner(facts, run, device, beat) for name, facts in setup.encoders.items()}
        self.encoders = {name: runner.encoder for name, runner in self._plain.items()}
        self._fused = FusedPath(self._plain, limits or {}, is_required=run.kernels == "fused")
        self._halving = Halving("the batch", device, run.batch_size)
        self.begin_shard()

    def begin_shard(self) -> ShardKernels:
        self._shard = ShardKernels(self._fused, list(self._plain))
        return self._shard

    def __call__(self, batch: Batch, only: Sequence[str] = ()) -> list[Encoded]:
        """In one piece, unless the batch's inputs and outputs do not fit on the device."""
        copied = batch.old_rows[0] if batch.old_rows else ()
        names = only or [name for name in self._plain if name not in copied]
        with self.device.explained():
            return self._halving.map(lambda rows: self._encode(_rows(batch, rows), names), len(batch.keys))

    def end_shard(self) -> None:
        with self.device.explained(), torch.inference_mode():
            self._shard.check_latest()

    @torch.inference_mode()
    def _encode(self, batch: Batch, names: Sequence[str]) -> Encoded:
        self.device.begin_batch()
        outputs: dict[str, torch.Tensor] = {}
        on_device = {column: self._copy_in(value) for column, value in batch.inputs.items()}
        inputs = {c: on_device[v.column] if isinstance(v, SameAs) else v for c, v in on_device.items()}
        moments = [self.device.now()]
        for name in names:
            plain = self._plain[name]
            plain.limit(self._halving.size)
            own = {part: value for (owner, part), value in inputs.items() if owner == name}
            results = self._shard.encode_fused(name, own, batch.keys) or plain(own, batch.keys)
            outputs |= {f"{name}.{out}": results[out] for out in plain.wanted}
            moments.append(self.device.now())
        copies, wait = self.device.copy_out(outputs)
        nbytes = sum(tensor.nbytes for tensor in copies.values()) + batch.value_bytes

        def laps() -> dict[str, float]:
            return dict(zip(names, map(self.device.seconds_between, moments, moments[1:]), strict=True))

        wait = self.device.explained()(wait)
        return Encoded(
            batch.keys, batch.numbers, batch.values, batch.position, copies, wait, laps, nbytes, batch.old_rows
        )

    def _copy_in(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return self.device.copy_in(value)
        if isinstance(value, list) and isinstance(value[0], Deferred):
            copies = ((self.device.copy_in(item.image), item.pixels) for item in value)
            return torch.stack([pixels.apply_on_device(image) if pixels else image for image, pixels in copies])
        return value


def _plain_runner(facts: Facts, run: RunOptions, device: Device, beat: Callable[[], None]) -> Runner:
    encoder = load(facts, device)
    beat()
    is_compiled = run.compile and not facts.settings.varying_axes()  # Or every batch could have another shape.
    return Runner(
        facts=facts,
        encoder=encoder,
        encode=torch.compile(encoder.encode, dynamic=False) if is_compiled else encoder.encode,
        wanted=facts.needed(),
        size=piece_size(facts, run.batch_size, device.torch.type),
        precision=facts.precision_on(device.torch.type),
        device=device,
        beat=beat,
        is_padded=is_compiled,
    )


def _rows(batch: Batch, rows: slice) -> Batch:
    inputs = {column: value if isinstance(value, SameAs) else value[rows] for column, value in batch.inputs.items()}
    lists = {name: getattr(batch, name)[rows] for name in ("keys", "numbers", "values", "old_rows")}
    return replace(batch, inputs=inputs, **lists)
