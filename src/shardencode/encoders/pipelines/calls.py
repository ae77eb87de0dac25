"""Calling a pipeline, and watching what passes between its parts."""

import contextlib
import inspect
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from types import FrameType, SimpleNamespace
from typing import Any, NamedTuple, NoReturn
from unittest.mock import patch

import diffusers
import torch
from diffusers.models.modeling_outputs import AutoencoderKLOutput, Transformer2DModelOutput
from PIL import Image
from torch.utils._pytree import tree_leaves, tree_map_only

from shardencode.encoders.pipelines.stand_ins import Rewrites, Unknown, is_denoiser
from shardencode.errors import first_line

CAPTION = "a red cat"
BLANK_SIDE = 448  # No model's own resolution.

Slot = tuple[int, int]  # Which call of `encode_prompt`, and which of its results.

_PICTURES = ("image", "mask_image", "control_image")
_MOST = {"num_inference_steps": 4, "num_frames": 17}  # Image-to-image pipelines skip most of the steps.


class Enough(BaseException):
    """Ends a pipeline's call. It is no `Exception`, because a pipeline may catch those."""


@dataclass(frozen=True)
class Call:
    """How a pipeline is called, but for the caption."""

    arguments: Mapping[str, Any]  # Those that do not keep their defaults.
    pictures: tuple[str, ...] = ()  # Those that take a picture.

    def __call__(self, pipeline: Any, caption: str, picture: Image.Image | None = None) -> None:
        pictures = {name: picture or Image.new("RGB", (BLANK_SIDE,) * 2, "white") for name in self.pictures}
        with contextlib.suppress(Enough), warnings.catch_warnings(action="ignore"):
            pipeline(prompt=caption, **pictures, **self.arguments)


@dataclass
class Seen:
    """What one call did."""

    results: dict[Slot, Any] = field(default_factory=dict)  # Of `encode_prompt`, if they hold tensors.
    names: dict[Slot, str] = field(default_factory=dict)  # The variables that `__call__` put those into.
    denoising: list[tuple[Any, dict[str, Any]]] = field(default_factory=list)  # Each call's model and arguments.
    state: torch.Tensor | None = None  # The latents that the scheduler gave last.
    decoded: torch.Tensor | None = None  # What the VAE was to decode.
    takes_mode: bool = False  # A picture's latents were not drawn.

    def handed(self) -> dict[str, list[torch.Tensor]]:
        """All tensors that the denoisers got, by argument."""
        found: dict[str, list[torch.Tensor]] = defaultdict(list)
        for _, arguments in self.denoising:
            for name, value in arguments.items():
                for key, inner in value.items() if isinstance(value, dict) else [("", value)]:
                    found[f"{name}.{key}" if key else name] += tensors_in(inner)
        return {name: tensors for name, tensors in found.items() if tensors}


class _Step(NamedTuple):
    """As a scheduler returns it."""

    prev_sample: torch.Tensor
    pred_original_sample: torch.Tensor


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def parameters_of(pipeline: Any) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(pipeline.__call__).parameters


def find_call(pipeline: Any, arguments: Mapping[str, Any], has_picture: bool) -> Call:
    """The least that must be added to the job's arguments for a call to reach the denoiser."""
    known = parameters_of(pipeline)
    if "prompt" not in known or not hasattr(pipeline, "encode_prompt"):
        raise Unknown("it has no encode_prompt")
    defaults = {name: each.default for name, each in known.items() if isinstance(each.default, int)}
    fewer: dict[str, Any] = {name: most for name, most in _MOST.items() if defaults.get(name, 0) > most}
    needed = ("image",) if has_picture else ()
    with_negative = [fewer | {"negative_prompt": ""}] if "negative_prompt" in known else []
    faults = []
    for pictures in dict.fromkeys([needed, tuple(name for name in _PICTURES if name in known)]):
        for settings in (fewer, dict[str, Any](), *with_negative):
            try:
                return _without_rewriting(pipeline, Call(settings | dict(arguments), pictures))
            except Unknown as fault:
                faults.append(fault)
    raise faults[-1]


def _without_rewriting(pipeline: Any, call: Call) -> Call:
    """A model is trained on the captions as they are, and not on what a prompt enhancer makes of them."""
    try:
        watch(pipeline, call)
    except Rewrites:
        for name, parameter in parameters_of(pipeline).items():
            if parameter.default is True and name not in call.arguments:
                with contextlib.suppress(Unknown):
                    watch(pipeline, off := replace(call, arguments={**call.arguments, name: False}))
                    return off
        raise
    return call


def watch(
    pipeline: Any,
    call: Call,
    caption: str = CAPTION,
    picture: Image.Image | None = None,
    *,
    edit: Callable[[Slot, Any], Any] = lambda _, value: value,
    state: Callable[[torch.Tensor], torch.Tensor] | None = None,
) -> Seen:
    """The call ends at the scheduler's first step. With `state`, each step gives that, and it ends at the VAE."""
    seen, encode_prompt, unnamed, calls = Seen(), pipeline.encode_prompt, dict[Slot, Any](), 0

    def name_results(frame: FrameType, *_: Any) -> Any:
        """The results have no names but those that the caller's next lines give them."""
        for name, value in frame.f_locals.items() if unnamed else ():
            for slot in [slot for slot, result in unnamed.items() if result is value][:1]:
                seen.names[slot] = name
                del unnamed[slot]
        return name_results

    def encode(*arguments: Any, **named: Any) -> Any:
        nonlocal calls
        result = encode_prompt(*arguments, **named)
        results = {slot: edit(slot, value) for slot, value in by_slot(calls, result).items()}
        unnamed.update({slot: value for slot, value in results.items() if tensors_in(value)})
        seen.results |= {
            slot: tree_map_only(torch.Tensor, torch.clone, results[slot]) for slot in unnamed & results.keys()
        }
        sys._getframe(1).f_trace = name_results
        calls += 1
        return tuple(results.values()) if isinstance(result, tuple) else results[calls - 1, 0]

    def denoise(model: Any, *arguments: Any, **named: Any) -> Any:
        given = dict(inspect.signature(type(model).forward).bind(model, *arguments, **named).arguments)
        del given["self"]
        seen.denoising.append((model, given))
        return Transformer2DModelOutput(sample=tree_map_only(torch.Tensor, torch.ones_like, next(iter(given.values()))))

    def step(*arguments: Any, **named: Any) -> _Step:
        if not state:
            raise Enough
        signature = inspect.signature(type(pipeline.scheduler).step)
        seen.state = state(signature.bind(None, *arguments, **named).arguments["sample"])
        return _Step(seen.state.clone(), seen.state.clone())

    def decode(latents: torch.Tensor, *_: Any, **__: Any) -> NoReturn:
        seen.decoded = latents
        raise Enough

    with contextlib.ExitStack() as stack:
        stack.enter_context(_as_unknown())
        stack.enter_context(torch.random.fork_rng(devices=[]))
        torch.default_generator.manual_seed(0)
        stack.enter_context(patch.object(pipeline, "encode_prompt", encode))
        stack.enter_context(patch.object(pipeline.scheduler, "step", step))
        for name, part in vars(pipeline).items():
            if is_denoiser(name) and isinstance(part, torch.nn.Module):
                stack.enter_context(patch.object(part, "forward", partial(denoise, part)))
        if vae := getattr(pipeline, "vae", None):
            stack.enter_context(patch.multiple(vae, decode=decode, encode=partial(blank_latents, pipeline, seen)))
        stack.callback(sys.settrace, sys.gettrace())
        sys.settrace(lambda *_: None)
        call(pipeline, caption, picture)
    if not seen.results or not seen.denoising:
        raise Unknown(f"its call does not use {'a transformer or UNet' if seen.results else 'encode_prompt'}")
    return seen


def prompt_results(pipeline: Any, call: Call, caption: str, picture: Image.Image | None, count: int) -> dict[Slot, Any]:
    """The call ends once it has used `encode_prompt` so many times."""
    results, encode_prompt = list[Any](), pipeline.encode_prompt

    def encode(*arguments: Any, **named: Any) -> Any:
        results.append(encode_prompt(*arguments, **named))
        if len(results) == count:
            raise Enough
        return results[-1]

    with patch.object(pipeline, "encode_prompt", encode), contextlib.ExitStack() as stack:
        if call.pictures and getattr(pipeline, "vae", None):
            stack.enter_context(patch.object(pipeline.vae, "encode", partial(blank_latents, pipeline, Seen())))
        call(pipeline, caption, picture)
    return {slot: value for at, result in enumerate(results) for slot, value in by_slot(at, result).items()}


def by_slot(call: int, result: Any) -> dict[Slot, Any]:
    return {(call, at): value for at, value in enumerate(result if isinstance(result, tuple) else [result])}


def blank_latents(pipeline: Any, seen: Seen, pixels: torch.Tensor, **_: Any) -> Any:
    """In place of `vae.encode`."""
    config = pipeline.vae.config
    own = {name.removeprefix("vae_"): value for name, value in vars(pipeline).items()}
    factor = own.get("scale_factor_spatial") or own.get("spatial_compression_ratio") or own["scale_factor"]
    step = own.get("scale_factor_temporal") or own.get("temporal_compression_ratio") or 1
    frames = [(count - 1) // step + 1 for count in pixels.shape[2:-2]]
    sides = [side // factor for side in pixels.shape[-2:]]
    latents = pixels.new_zeros(len(pixels), config.get("z_dim") or config.latent_channels, *frames, *sides)

    def mode() -> torch.Tensor:
        seen.takes_mode = True
        return latents

    output = AutoencoderKLOutput(latent_dist=SimpleNamespace(sample=lambda *_, **__: latents, mode=mode))
    output.latent = latents
    return output


@contextlib.contextmanager
def _as_unknown() -> Iterator[None]:
    diffusers.utils.logging.set_verbosity_error()
    try:
        yield
    except (Unknown, MemoryError):
        raise
    except Exception as error:
        raise Unknown(f"its call ends in {type(error).__name__}: {first_line(error):.200}") from error
