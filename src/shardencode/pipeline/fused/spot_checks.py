"""A rank on the fused path, and the spot checks that can take it off."""

import logging
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from shardencode.encoders.contract import FusableEncoder, Results
from shardencode.errors import first_line
from shardencode.pipeline.events import EncodeAgain
from shardencode.pipeline.fused.choice import refusal
from shardencode.pipeline.fused.self_check import batch_shapes, fused_runner, pictures
from shardencode.pipeline.runner import EncoderFailed, Inputs, Runner

log = logging.getLogger(__name__)

# A spot check takes this many samples of a batch: of each shard's last, and of one in every so many samples.
_SPOT_SAMPLES, _SPOT_INTERVAL = 2, 2048


@dataclass(frozen=True)
class _BothPaths:
    """An encoder that has passed the self-check."""

    encoder: FusableEncoder  # Loaded.
    fused: Runner  # For all samples.
    plain: Runner  # For those of the spot checks.
    limit: float  # The distance between the two that still counts as rounding.


class FusedPath:
    """The encoders that are on the fused path. After the first sign of a fault, the rank has none."""

    def __init__(self, plain: Mapping[str, Runner], limits: Mapping[str, float], *, is_required: bool) -> None:
        self._is_required = is_required
        self.encoders: dict[str, _BothPaths] = {}
        for name, limit in limits.items():
            runner, encoder = plain[name], plain[name].encoder
            assert isinstance(encoder, FusableEncoder)
            size = min(runner.size, _SPOT_SAMPLES)
            spot = replace(runner, encode=encoder.encode, wanted=encoder.compared, size=size, is_padded=False)
            self.encoders[name] = _BothPaths(encoder, fused_runner(runner), spot, limit)
        for name, paths in self.encoders.items():
            if not paths.fused.facts.settings.varying_axes():
                self._warm_up(name, paths)

    def encode(self, name: str, inputs: Inputs, keys: list[str]) -> Results | None:
        """None for an encoder that is on the plain path."""
        try:
            return paths.fused(inputs, keys) if (paths := self.encoders.get(name)) else None
        except EncoderFailed as failure:
            self.leave(f"encoders.{name} failed on the fused path ({first_line(failure.__cause__ or failure)})")
            return None

    def leave(self, cause: str) -> None:
        """Safe from any thread."""
        if self._is_required:
            raise refusal("this rank", cause)
        if self.encoders:
            self.encoders = {}
            log.warning("this rank stays on the plain path, and encodes its open shards again: %s", cause)

    @torch.inference_mode()
    def _warm_up(self, name: str, paths: _BothPaths) -> None:
        """cuDNN times its kernels in the first full batch. That belongs to loading, and not to a shard's rate."""
        device, (shape,) = paths.fused.device, batch_shapes(paths.fused.facts, paths.fused.size)
        with device.explained():
            self.encode(name, paths.encoder.inputs_of(pictures(*shape, device.torch)), ["the warm-up"] * shape[0])


@dataclass
class _Checks:
    """One encoder's spot checks in one shard."""

    paths: _BothPaths  # The encoder's.
    unchecked: int = 0  # Samples since the last check.
    latest: tuple[Inputs, Results, list[str]] | None = None  # Some samples of the latest batch, with their keys.
    found: list[tuple[Results, Callable[[], float]]] = field(default_factory=list)  # As `copy_out` gives them.

    def check_latest(self) -> None:
        if self.latest is None:
            return
        (inputs, results, keys), self.latest, self.unchecked = self.latest, None, 0
        reference = self.paths.plain(inputs, keys)
        found = {"distance": self.paths.encoder.distance(results, reference)}
        for out, value in reference.items():
            if not value.is_floating_point():
                found["equal"] = (results[out] == value).flatten(1).float().mean(1)
        copies, wait = self.paths.plain.device.copy_out(found)
        self.found.append((copies, self.paths.plain.device.explained()(wait)))

    def summary(self) -> dict[str, float]:
        for _, wait in self.found:
            wait()
        joined = {name: torch.cat([found[name] for found, _ in self.found]) for name in self.found[0][0]}
        summary = {"samples": len(joined["distance"]), "distance": joined["distance"].max().item()}
        summary["limit"] = self.paths.limit
        return summary | ({"equal": joined["equal"].mean().item()} if "equal" in joined else {})


class ShardKernels:
    """What ran for one shard. The main thread encodes and queues the checks, and then the shard's writer confirms."""

    def __init__(self, path: FusedPath, encoders: list[str]) -> None:
        self._path, self._encoders = path, encoders
        self._checks: dict[str, _Checks] = {}

    def encode_fused(self, name: str, inputs: Inputs, keys: list[str]) -> Results | None:
        """None for an encoder that is on the plain path."""
        paths = self._path.encoders.get(name)
        if paths is None or (results := self._path.encode(name, inputs, keys)) is None:
            return None
        checks = self._checks.setdefault(name, _Checks(paths))
        start = random.randrange(max(len(keys) - _SPOT_SAMPLES, 0) + 1)
        rows = slice(start, start + _SPOT_SAMPLES)
        checks.latest = _rows(inputs, rows), _rows(results, rows), keys[rows]
        checks.unchecked += len(keys)
        if checks.unchecked >= _SPOT_INTERVAL:
            checks.check_latest()
        return results

    def check_latest(self) -> None:
        """After the last batch, so that a fault that began anywhere in the shard and lasts is seen."""
        for checks in self._checks.values():
            checks.check_latest()

    def confirm(self, shard: str) -> dict[str, Any]:
        """The entries for the receipt, once the spot checks have agreed."""
        summaries = {name: checks.summary() for name, checks in self._checks.items()}
        for name, summary in summaries.items():
            if not summary["distance"] <= summary["limit"]:  # Or it is NaN.
                self.doubt(
                    name,
                    f"in shard {shard}, a spot check of encoders.{name} found the fused results "
                    f"{summary['distance']:.2g} from the plain ones, and rounding explains {summary['limit']:.2g}",
                )
        if self._checks and not self._path.encoders:
            raise EncodeAgain
        kernels = {name: "fused" if name in summaries else "plain" for name in self._encoders}
        return {"kernels": kernels, "spot_checks": summaries}

    def doubt(self, name: str, cause: str) -> None:
        """Raise if the fused path may be to blame for what is wrong with this encoder's results."""
        if name in self._checks:
            self._path.leave(cause)
            raise EncodeAgain


def _rows(tensors: dict[Any, Any], rows: slice) -> dict[Any, Any]:
    return {name: value[rows] for name, value in tensors.items()}
