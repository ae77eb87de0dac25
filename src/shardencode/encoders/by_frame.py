"""A model of pictures, on clips."""

from collections.abc import Collection
from typing import Any

import torch

from shardencode.encoders.contract import LoadedEncoder, Results
from shardencode.sample import Sample


class ByFrame(LoadedEncoder):
    """Each output gets a first axis of frames, except those `of_whole_clip`, which are averaged over them."""

    def __init__(self, encoder: LoadedEncoder, of_whole_clip: Collection[str], frames_at_once: int | None) -> None:
        self._encoder, self._of_whole_clip, self._size = encoder, of_whole_clip, frames_at_once or 32

    def prepare(self, sample: Sample) -> Any:
        return self._encoder.prepare(sample)

    def encode(self, batch: Any) -> Results:
        parts = batch if isinstance(batch, dict) else {None: batch}
        count, length = next(part for part in parts.values() if _is_clips(part)).shape[:2]
        pieces = []
        for start in range(0, count * length, self._size):
            frames = range(start, min(start + self._size, count * length))
            given = {name: _rows(part, frames, length) for name, part in parts.items()}
            pieces.append(self._encoder.encode(given.get(None, given)))
        results = {out: torch.cat([piece[out] for piece in pieces]).unflatten(0, (count, length)) for out in pieces[0]}
        for out in results.keys() & self._of_whole_clip:
            results[out] = results[out].float().mean(1) if results[out].is_floating_point() else results[out][:, 0]
        return results


def _is_clips(part: Any) -> bool:
    return isinstance(part, torch.Tensor) and part.ndim == 5


def _rows(part: Any, frames: range, length: int) -> Any:
    """What is not pixels, such as a caption's tokens, is the same for all frames of a clip."""
    if _is_clips(part):
        return part.flatten(0, 1)[frames.start : frames.stop]
    rows = [part[frame // length] for frame in frames]
    return torch.stack(rows) if isinstance(part, torch.Tensor) else rows
