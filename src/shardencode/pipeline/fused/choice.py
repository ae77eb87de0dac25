"""What `run.kernels` and the self-check's verdicts decide."""

import logging
import os
from collections.abc import Callable, Mapping

import torch

from shardencode.encoders.contract import Facts
from shardencode.errors import Error, UsageError, first_line
from shardencode.options import RunOptions
from shardencode.pipeline.fused.self_check import Trial, Verdict
from shardencode.pipeline.fused.verdicts import verdict_on
from shardencode.pipeline.runner import piece_size

log = logging.getLogger(__name__)

_LEAST_SPEEDUP = 1.1
# As multiples of the plain path's distance from fp32. Real pictures vary more than the self-check's do.
_SELF_CHECK_LIMIT, _SPOT_CHECK_LIMIT = 1.5, 10
_FP32_ROUNDING = 1e-4  # What two right computations in fp32 may differ by.


def choose_fused(
    encoders: Mapping[str, Facts], run: RunOptions, device: torch.device, beat: Callable[[], None]
) -> dict[str, float]:
    """The encoders that take the fused path, each with the distance from the plain path that its spot checks allow."""
    mode = run.kernels
    fusable = {name: facts for name, facts in encoders.items() if facts.is_fusable}
    if mode == "fused" and not fusable:
        raise UsageError('run.kernels = "fused" is for vq and vae encoders, and this job has none. Set it to "auto".')
    if mode == "plain" or not fusable or (mode == "auto" and not _can_run_kernels(device)):
        return {}
    limits, refused = {}, dict[str, list[str]]()
    for name, facts in fusable.items():
        trial = Trial(facts, device, piece_size(facts, run.batch_size, device.type))
        verdict = _verdict(trial, beat)
        if cause := _objection(verdict, needs_speed=mode == "auto"):
            if mode == "fused":
                raise refusal(f"encoders.{name}", cause)
            refused.setdefault(cause, []).append(f"encoders.{name}")
        else:
            log.info("encoders.%s takes the fused path, %s", name, _speed_text(verdict))
            limits[name] = _SPOT_CHECK_LIMIT * (verdict.plain_distance + _FP32_ROUNDING)
    for cause, names in refused.items():
        log.warning("%s will run on the plain path: %s", " and ".join(names), cause)
    return limits


def refusal(who: str, cause: str) -> Error:
    return Error(f'{who} cannot use the fused path: {cause}.\nSet run.kernels = "auto" to go on with the plain path.')


def _can_run_kernels(device: torch.device) -> bool:
    return device.type == "cuda" or (device.type == "cpu" and "TRITON_INTERPRET" in os.environ)


def _verdict(trial: Trial, beat: Callable[[], None]) -> Verdict:
    if not _can_run_kernels(trial.device):
        return Verdict(failure=f"it needs an NVIDIA GPU, and the device is {trial.device.type}")
    try:
        import triton
    except Exception as error:  # A build that does not fit this machine can raise anything.
        return Verdict(failure=f"Triton cannot be imported ({first_line(error)})")
    return verdict_on(trial, f"{triton.__version__} {os.environ.get('TRITON_INTERPRET')}", beat)


def _objection(verdict: Verdict, *, needs_speed: bool) -> str | None:
    if verdict.failure:
        return verdict.failure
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
