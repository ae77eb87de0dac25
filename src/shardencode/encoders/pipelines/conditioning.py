"""Which results of `encode_prompt` the denoiser gets, in which branch, and which of their rows count."""

import contextlib
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from PIL import Image

from shardencode.encoders.pipelines.calls import CAPTION, Call, Seen, Slot, find_call, parameters_of, tensors_in, watch
from shardencode.encoders.pipelines.padding import needs_all_rows
from shardencode.encoders.pipelines.stand_ins import PICTURE_ENCODER, TextStandIn, Unknown

LONG_CAPTION = "a red cat " * 700
# The first two have as many tokens. Then come one that pipelines clean or parse, one past every limit, and none.
CAPTIONS = (CAPTION, "a red dog", ' A <b>Sign</b> says "OPEN 24/7",  at café &amp; bar_2. ', LONG_CAPTION, "")

_NEGATIVE = {"negative", "uncond"}
_GUIDANCE = {"negative_prompt": "", "true_cfg_scale": 2.0, "guidance_scale": 2.0}
_ABSENT = (-1, -1)  # The slot of a mask that the negative branch goes without.
_MOST_BRANCHES = 64  # Along one axis of an argument. Some pipelines repeat the text for each frame.


@dataclass(frozen=True, kw_only=True)
class PromptOutput:
    """One result of `encode_prompt`."""

    slot: Slot  # Where it is among them.
    negative: Slot | None  # Its twin in the negative branch.
    argument: str  # Of the denoiser, which gets it.
    batch_axis: int | None  # None for a value that a whole batch shares, and for the item of a list.
    shape: tuple[int, ...]  # Without that axis. The rows are -1 if they vary.
    is_mask: bool  # By its name and its values.
    mask: str | None = None  # The output that says which of its rows are ignored, if those are cut off.
    takes_padding: bool = True  # The denoiser can be told to ignore rows, or takes a list.
    padded_rows: int | None = None  # How many the pipeline has before that, if it is always the same.

    def of(self, result: Any) -> torch.Tensor:
        """From what a call with one caption gave."""
        (tensor,) = tensors_in(result)
        return tensor if self.batch_axis is None else tensor.select(self.batch_axis, 0)


@dataclass(frozen=True, kw_only=True)
class Conditioning:
    """What is stored of a caption."""

    call: Call  # It has the negative branch, if the pipeline has one.
    outputs: Mapping[str, PromptOutput]  # By the pipeline's names. The first is the main one.
    models: tuple[str, ...] = ()  # The parts that compute them.
    takes_picture: bool = False  # They depend on it.
    negative_varies: bool = False  # The negative branch depends on the sample.
    probe: str = ""  # A hash of the outputs for `CAPTIONS`, with stand-ins as the models.

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of all that a sample has."""
        own = {name: output.shape for name, output in self.outputs.items()}
        return own | {f"negative_{name}": shape for name, shape in own.items() if self.negative_varies}

    def calls(self, *, with_negative: bool) -> int:
        """How many of `encode_prompt` it takes."""
        slots = (slot for each in self.outputs.values() for slot in (each.slot, with_negative and each.negative))
        return max(slot[0] for slot in slots if slot) + 1

    def values(self, results: Mapping[Slot, Any], *, is_negative: bool = False) -> dict[str, torch.Tensor]:
        values = {}
        for name, output in self.outputs.items():
            result = results.get(output.negative if is_negative and output.negative else output.slot)
            if tensors_in(result):
                values[name] = output.of(result)
        for name, output in self.outputs.items():
            if output.is_mask and name not in values:  # A pipeline may give no mask where all rows count.
                states = next(iter(values.values()))
                values[name] = torch.ones(len(states), dtype=torch.long, device=states.device)
        masks = {output.mask for output in self.outputs.values() if output.mask}
        rows = {mask: int(max(values[mask].nonzero().flatten().tolist(), default=0)) + 1 for mask in masks}
        return {
            name: values[name][: rows[out.mask]] if out.mask else values[name] for name, out in self.outputs.items()
        }


def find_conditioning(pipeline: Any, arguments: Mapping[str, Any], has_picture: bool) -> Conditioning:
    """The pipeline's text encoders are stand-ins."""
    forwards = {name: getattr(part, "forward", None) for name, part in vars(pipeline).items()}
    texts = {name: each for name, each in forwards.items() if isinstance(each, TextStandIn) and name != PICTURE_ENCODER}
    call, first = _with_guidance(pipeline, find_call(pipeline, arguments, has_picture))
    probes = [first, *(watch(pipeline, call, caption) for caption in CAPTIONS[1:])]
    found = Conditioning(call=call, outputs=_outputs(probes))
    found = replace(found, outputs=_with_masks(pipeline, found, probes))
    if "image" in call.pictures:
        probes.append(watch(pipeline, call, picture=Image.new("RGB", (640, 320))))
    positive = [found.values(seen.results) for seen in probes]
    has_negative = any(output.negative for output in found.outputs.values())
    negative = [found.values(seen.results, is_negative=True) for seen in probes] if has_negative else []
    outputs = {
        name: _with_shape(name, out, [each[name] for each in positive + negative])
        for name, out in found.outputs.items()
    }
    has_mask = any("mask" in name and value is None for name, value in first.denoising[0][1].items())
    for name, output in outputs.items():
        if output.shape[:1] == (-1,) and not (
            output.mask or has_mask or isinstance(first.results.get(output.slot), list)
        ):
            outputs[name] = replace(output, takes_padding=False)
    twins = [name for name, output in outputs.items() if output.negative]
    return replace(
        found,
        outputs=outputs,
        models=tuple(name for name, forward in texts.items() if forward.was_called),
        takes_picture="image" in call.pictures and not _same(list(positive[0].values()), list(positive[-1].values())),
        negative_varies=any(not _same(each[name], negative[0][name]) for each in negative for name in twins),
        probe=_digest(positive + negative),
    )


def _with_guidance(pipeline: Any, call: Call) -> tuple[Call, Seen]:
    """The call as it is, unless it has no negative branch and can be given one."""
    plain, more = watch(pipeline, call), dict[str, Any]()
    for name in (name for name in _GUIDANCE if name in parameters_of(pipeline) and name not in call.arguments):
        if any(map(_is_negative, plain.names.values())):
            break
        more[name] = _GUIDANCE[name]
        with contextlib.suppress(Unknown):
            seen = watch(pipeline, guided := replace(call, arguments={**call.arguments, **more}))
            if any(map(_is_negative, seen.names.values())):
                return guided, seen
    return call, plain


def _is_negative(name: str) -> bool:
    return bool(_NEGATIVE & set(name.split("_")))


def _stem(name: str) -> list[str]:
    return [word for word in name.split("_") if word not in (*_NEGATIVE, "prompt")]


def _outputs(probes: Sequence[Seen]) -> dict[str, PromptOutput]:
    """Names only suggest the branches. They must account for all that the denoiser got of the caption."""
    names = {slot: name for seen in reversed(probes) for slot, name in seen.names.items()}
    handed, (one, other), outputs = [seen.handed() for seen in probes], probes[:2], dict[str, PromptOutput]()
    for slot in sorted({slot for seen in probes for slot in seen.results}):
        name, is_text = names.get(slot), not _same(one.results.get(slot), other.results.get(slot))
        if name and _is_negative(name):
            if is_text:
                raise Unknown(f"its {name} depends on the words of the caption")
            continue
        twin = next((at for at, n in names.items() if name and _is_negative(n) and _stem(n) == _stem(name)), None)
        present = [(seen.results, own) for seen, own in zip(probes, handed, strict=True) if slot in seen.results]
        argument = next(
            (a for a in present[0][1] if all(_gets(own.get(a, []), r, slot, twin) for r, own in present)), None
        )
        if not (name and argument) or name in outputs:
            if is_text:
                raise Unknown(f"the denoiser does not get {name or 'a result'} as encode_prompt gives it")
            continue
        result = present[0][0][slot]
        (tensor,) = tensors_in(result)
        axes = [axis for axis, size in enumerate(tensor.shape[:2]) if size == 1 and tensor is result]
        is_mask = (
            "mask" in name and tensor.ndim == 2 and axes[:1] == [0] and bool(((tensor == 0) | (tensor == 1)).all())
        )
        if len(present) < len(probes) and not is_mask:
            raise Unknown(f"it has {name} for some captions only")
        outputs[name] = PromptOutput(
            slot=slot, negative=twin, argument=argument, batch_axis=next(iter(axes), None), shape=(), is_mask=is_mask
        )
    changing = [argument for argument, tensors in handed[0].items() if not _same(tensors, handed[1].get(argument))]
    for argument in set(changing) - {output.argument for output in outputs.values()}:
        raise Unknown(f"the denoiser's {argument} depends on the caption, and is no result of encode_prompt")
    if not changing:
        raise Unknown("the denoiser gets the same for two captions")
    main = next(name for name, output in outputs.items() if output.argument in changing)
    for name, output in outputs.items():
        is_rarer = len(handed[0].get(output.argument, [])) < len(handed[0][outputs[main].argument])
        if output.is_mask and not output.negative and outputs[main].negative and is_rarer:
            outputs[name] = replace(output, negative=_ABSENT)
    return {main: outputs[main]} | outputs


def _gets(given: list[torch.Tensor], results: Mapping[Slot, Any], slot: Slot, twin: Slot | None) -> bool:
    """Whether an argument holds that result, and besides only its twin."""
    own, twins = tensors_in(results[slot]), tensors_in(results.get(twin)) if twin else []
    if len(own) != 1:
        return False
    holds_own = False
    for tensor in given:
        axes = [axis for axis, size in enumerate(tensor.shape[:2]) if 1 < size <= _MOST_BRANCHES]
        for pieces in (tensor.unbind(axis) if axis is not None else [tensor] for axis in [*axes, None]):
            if all(any(_begins_with(piece, value) for value in own + twins) for piece in pieces):
                holds_own |= any(_begins_with(piece, own[0]) for piece in pieces)
                break
        else:
            return False
    return holds_own


def _begins_with(piece: torch.Tensor, value: torch.Tensor) -> bool:
    """States may be padded with zeros, and a mask may go on over the picture's tokens."""
    count = value.numel()
    if piece.numel() < count or not count or piece[(0,) * piece.ndim] != value[(0,) * value.ndim]:
        return False
    flat = piece.flatten().float()
    is_line = piece.squeeze().ndim == 1 and value.squeeze().ndim <= 1
    return torch.equal(flat[:count], value.flatten().float()) and (is_line or not flat[count:].any())


def _with_masks(pipeline: Any, found: Conditioning, probes: Sequence[Seen]) -> dict[str, PromptOutput]:
    """A mask is of the outputs that always have as many rows."""
    outputs, values = dict(found.outputs), [found.values(seen.results) for seen in probes]
    rows = {name: [each[name].shape[:1] for each in values] for name in outputs}
    masks = [name for name, output in outputs.items() if output.is_mask]
    for mask in (mask for mask in masks if [rows[other] for other in masks].count(rows[mask]) == 1):
        masked = [name for name in outputs if rows[name] == rows[mask] and (name == mask or values[0][name].ndim > 1)]
        own = [outputs[name] for name in masked]
        axes = {slot: int(output.batch_axis == 0) for output in own for slot in (output.slot, output.negative)}
        if masked[1:] and not needs_all_rows(pipeline, found.call, axes, probes[0]):
            padded = rows[mask][0][0] if len(set(rows[mask])) == 1 else None
            outputs |= {name: replace(outputs[name], mask=mask, padded_rows=padded) for name in masked}
    return outputs


def _with_shape(name: str, output: PromptOutput, values: list[torch.Tensor]) -> PromptOutput:
    first, *others = shapes = {tuple(value.shape) for value in values}
    if len({shape[1:] for shape in shapes}) > 1:
        raise Unknown(f"its {name} has a length that varies, and is not along its first axis")
    return replace(output, shape=(-1, *first[1:]) if others or output.mask else first)


def _same(one: Any, other: Any) -> bool:
    first, second = tensors_in(one), tensors_in(other)
    return len(first) == len(second) and all(map(torch.equal, first, second))


def _digest(probes: list[dict[str, torch.Tensor]]) -> str:
    """A stand-in gives whole numbers. What a pipeline computes of them may round differently on another processor."""
    digest = hashlib.sha256()
    for name, value in (each for values in probes for each in values.items()):
        value = value.float().contiguous()
        is_whole = torch.equal(value, value.round())
        digest.update(f"{name} {tuple(value.shape)}".encode())
        digest.update(value.numpy().tobytes() if is_whole else f"{value.double().abs().mean():.3g}".encode())
    return digest.hexdigest()[:16]
