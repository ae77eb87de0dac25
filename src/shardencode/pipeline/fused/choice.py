"""What `run.kernels` and the self-check's verdicts decide."""

import contextlib
import logging
import os
from collections.abc import Callable

import torch

from shardencode.errors import Error, UsageError, first_line
from shardencode.pipeline.fused.self_check import Candidate, Verdict
from shardencode.pipeline.fused.verdicts import key_of, verdict_on
from shardencode.pipeline.fused.withdrawal import Withdrawal
from shardencode.pipeline.runner import piece_size
from shardencode.planning.setup import Setup
from shardencode.shard import digest
from shardencode.storage.cache import node_cache

log = logging.getLogger(__name__)

_LEAST_SPEEDUP = 1.1
# As multiples of the plain path's distance from fp32. Real pictures vary more than the self-check's do.
_SELF_CHECK_LIMIT, _SPOT_CHECK_LIMIT = 1.5, 10
_FP32_ROUNDING = 1e-4  # What two right computations in fp32 may differ by.
# Zeros are 1 from any result, so a limit near that would pass anything.
_MOST_ROUNDING, _WIDEST_LIMIT = 0.25, 0.5


def choose_fused(
    setup: Setup, device: torch.device, beat: Callable[[], None]
) -> tuple[dict[str, float], Withdrawal | None]:
    """The encoders that take the fused path, each with the distance from the plain path that its spot checks allow."""
    run = setup.job.run
    mode = run.kernels
    trials = {
        name: Candidate(facts, device, piece_size(facts, run.batch_size, device.type))
        for name, facts in setup.encoders.items()
        if facts.is_fusable
    }
    if mode == "fused" and not trials:
        raise UsageError('run.kernels = "fused" is for vq and vae encoders, and this job has none. Set it to "auto".')
    if mode == "plain" or not trials or (mode == "auto" and not _can_run_kernels(device)):
        return {}, None
    obstacle, withdrawal = _obstacle(device), None
    if not obstacle:
        withdrawal = Withdrawal(digest([key_of(trial) for trial in trials.values()], 16), setup.ledger)
        if mode == "auto" and withdrawal.exists():
            obstacle = 'an earlier run failed on the fused path on such a card. run.kernels = "fused" tries it again'
    limits, refused = {}, dict[str, list[str]]()
    for name, trial in trials.items():
        verdict = Verdict(failure=obstacle) if obstacle else verdict_on(trial, beat)
        if cause := _objection(verdict, needs_speed=mode == "auto"):
            if mode == "fused":
                raise refusal(f"encoders.{name}", cause)
            refused.setdefault(cause, []).append(f"encoders.{name}")
        else:
            log.info("encoders.%s takes the fused path, %s", name, _speed_text(verdict))
            limits[name] = min(_SPOT_CHECK_LIMIT * (verdict.plain_distance + _FP32_ROUNDING), _WIDEST_LIMIT)
    for cause, names in refused.items():
        log.warning("%s will run on the plain path: %s", " and ".join(names), cause)
    return limits, withdrawal


def refusal(who: str, cause: str) -> Error:
    return Error(f'{who} cannot use the fused path: {cause}.\nSet run.kernels = "auto" to go on with the plain path.')


def _can_run_kernels(device: torch.device) -> bool:
    return device.type == "cuda" or (device.type == "cpu" and "TRITON_INTERPRET" in os.environ)


def _obstacle(device: torch.device) -> str | None:
    """Makes Triton ready, or says why it cannot run."""
    if not _can_run_kernels(device):
        return f"it needs an NVIDIA GPU, and the device is {device.type}"
    if not os.environ.keys() & {"TRITON_CACHE_DIR", "TRITON_HOME"}:
        with contextlib.suppress(OSError):  # Its own choice is the home folder, which is often shared or read-only.
            os.environ["TRITON_CACHE_DIR"] = str(node_cache("triton"))
    try:
        import triton  # noqa: F401
    except Exception as error:  # A build that does not fit this machine can raise anything.
        return f"Triton cannot be imported ({first_line(error)})"
    return None


def _objection(verdict: Verdict, *, needs_speed: bool) -> str | None:
    if verdict.failure:
        return verdict.failure
    if not verdict.plain_distance <= _MOST_ROUNDING:  # Or it is NaN.
        return (
            f"the self-check has nothing to compare with, as the plain results were {verdict.plain_distance:.2g} "
            "from fp32. Check the encoder's precision"
        )
    if not verdict.fused_distance <= _SELF_CHECK_LIMIT * verdict.plain_distance + _FP32_ROUNDING:  # Or it is NaN.
        return (
            f"in the self-check, the fused results were {verdict.fused_distance:.2g} from fp32, "
            f"and the plain ones {verdict.plain_distance:.2g}"
        )
    if needs_speed and verdict.plain_seconds < _LEAST_SPEEDUP * verdict.fused_seconds:
        return f"the fused one was not 10% faster, but {_speed_text(verdict)}"
    return None


def _speed_text(verdict: Verdict) -> str:
    return f"{verdict.plain_seconds / verdict.fused_seconds:.2g} times as fast in the self-check"
