"""What the encoders of text share: which captions they get, and encoding all of a sample's."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from shardencode.encoders.contract import Facts, LoadedEncoder, Results
from shardencode.encoders.pretrained import PretrainedSettings
from shardencode.errors import BadSample, UsageError
from shardencode.media.fields import as_names
from shardencode.media.reads import Read
from shardencode.sample import Sample

if TYPE_CHECKING:
    import torch

CUT = "caption cut to the model's length"  # A note.
_MOST_CAPTIONS = 100  # Of one sample. A batch is padded to the most that any of its samples has.


class CaptionSettings(PretrainedSettings):
    """The keys of `text` and `sentence`."""

    caption: str | list[str] | None = None  # The input's field, in place of `input.text`.
    all_captions: bool = False  # Encode every caption of a list, or every line, along a leading axis.
    prefix: str = ""  # Put before each caption.
    normalize: bool = False  # Scale the caption's one vector to length 1.

    def reads(self) -> tuple[Read, ...]:
        return (Read("text", as_names(self.caption)),)

    def row_counts(self) -> dict[str, str]:
        return {out: "count" for out in self.outputs if out != "count"} if self.all_captions else {}

    def check_stored(self, facts: Facts) -> None:
        if "count" in facts.stored and not self.all_captions:
            raise UsageError(f"{facts.name}.count is the number of captions. Set {self.where}.all_captions = true.")

    def load(self, facts: Facts, device: "torch.device") -> LoadedEncoder:
        encoder = self.load_for_one(facts, device)
        return EveryCaption(encoder, device, facts.needed()) if self.all_captions else encoder

    def load_for_one(self, facts: Facts, device: "torch.device") -> "LoadedCaptionEncoder":
        raise NotImplementedError


class LoadedCaptionEncoder(LoadedEncoder):
    """It encodes one caption of each sample."""

    def __init__(self, settings: CaptionSettings) -> None:
        self.fields = as_names(settings.caption)

    def prepare(self, sample: Sample) -> dict[str, Any]:
        return self.prepare_caption(sample.decoder("text", self.fields).value, sample)

    def prepare_caption(self, caption: str, sample: Sample) -> dict[str, Any]:
        raise NotImplementedError


class EveryCaption(LoadedEncoder):
    """Gives another encoder all the captions of a batch, in pieces of the batch's size."""

    def __init__(self, encoder: LoadedCaptionEncoder, device: "torch.device", needed: set[str]) -> None:
        self._encoder, self._device, self._needed = encoder, device, needed - {"count"}

    def prepare(self, sample: Sample) -> dict[str, Any]:
        captions = sample.decoder("text", self._encoder.fields).every
        if len(captions) > _MOST_CAPTIONS:
            raise BadSample(f"too many captions: it has {len(captions):,}, and all_captions takes {_MOST_CAPTIONS}")
        return _counted([self._encoder.prepare_caption(caption, sample) for caption in captions])

    def prepare_empty_prompt(self, sample: Sample) -> dict[str, Any]:
        return _counted([self._encoder.prepare_empty_prompt(sample)])

    def encode(self, batch: dict[str, Any]) -> Results:
        import torch

        counts, captions = list(map(len, batch["captions"])), [each for own in batch["captions"] for each in own]
        starts = range(0, len(captions), len(counts))
        pieces = [self._encoder.encode(self._batch_of(captions[start : start + len(counts)])) for start in starts]
        rows = {out: torch.cat([piece[out] for piece in pieces]).split(counts) for out in self._needed}
        padded = {out: torch.nn.utils.rnn.pad_sequence(list(own), batch_first=True) for out, own in rows.items()}
        return padded | {"count": batch["count"]}

    def _batch_of(self, captions: list[Mapping[str, Any]]) -> dict[str, Any]:
        import torch

        columns = {name: [caption[name] for caption in captions] for name in captions[0]}
        return {
            name: sent(torch.from_numpy(np.stack(values)), self._device)
            if isinstance(values[0], np.ndarray)
            else values
            for name, values in columns.items()
        }


def sent(tensor: "torch.Tensor", device: "torch.device") -> "torch.Tensor":
    """A copy from memory that is not pinned would wait for the GPU."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def _counted(captions: list[dict[str, Any]]) -> dict[str, Any]:
    return {"captions": captions, "count": np.array(len(captions), np.int64)}
