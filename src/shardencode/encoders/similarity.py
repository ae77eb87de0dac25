"""How well a caption fits its picture: the cosine of their vectors, by CLIP or SigLIP."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

from shardencode.encoders.contract import Facts, LoadedEncoder, Results
from shardencode.encoders.file_choice import ModelRequest
from shardencode.encoders.image import ImageSettings
from shardencode.encoders.offload import Offload
from shardencode.encoders.pixel_input import PixelSettings
from shardencode.encoders.text import TextSettings
from shardencode.errors import UsageError
from shardencode.media.reads import Read
from shardencode.options import option
from shardencode.sample import Sample

if TYPE_CHECKING:
    import torch

_TEXT_VECTORS = {"clip": "projected", "siglip": "pooled"}  # By model_type, the one in the pictures' space.


class SimilaritySettings(PixelSettings):
    """`type = "similarity"`. It is an `image` and a `text` encoder in one, and shares their weights."""

    caption: str | list[str] | None = None  # The input's field, in place of `input.text`.
    offload: Offload = option(default="auto", recipe=False)  # Whether layers wait in host memory.

    outputs: ClassVar = ("score",)
    of_whole_clip: ClassVar = ("score",)
    configs: ClassVar = ImageSettings.configs

    def reads(self) -> tuple[Read, ...]:
        return (*super().reads(), *self._half(TextSettings).reads())

    def model_requests(self) -> dict[str, ModelRequest]:
        return self._half(TextSettings).model_requests() | super().model_requests()

    def examine(self, facts: Facts) -> Facts:
        kind = facts.files["model"].config().get("model_type")
        if kind not in _TEXT_VECTORS:
            raise UsageError(
                f"{self.where}.model is a {kind or 'non-transformers'} model, and similarity needs both towers of "
                "CLIP, or of a SigLIP of one resolution.\nUse one such as google/siglip-base-patch16-224."
            )
        image, text = (
            half.examine(replace(facts, settings=half, stored=frozenset([output])))
            for half, output in ((self._half(ImageSettings), "pooled"), (self._half(TextSettings), _TEXT_VECTORS[kind]))
        )
        halves = {"image": image, "text": replace(text, gpu_precision=image.gpu_precision)}
        return replace(image, settings=self, stored=facts.stored, details=halves)

    def load(self, facts: Facts, device: "torch.device") -> LoadedEncoder:
        image, text = facts.details["image"], facts.details["text"]
        return _LoadedSimilarity(image.settings.load(image, device), text.settings.load(text, device), *text.stored)

    def _half(self, kind: Any) -> Any:
        """With those of these settings that it has."""
        return kind(**{name: value for name, value in vars(self).items() if name in kind.__dataclass_fields__})


class _LoadedSimilarity(LoadedEncoder):
    """Both towers."""

    def __init__(self, image: LoadedEncoder, text: LoadedEncoder, text_vector: str) -> None:
        self._image, self._text, self._text_vector = image, text, text_vector

    def prepare(self, sample: Sample) -> dict[str, Any]:
        return {**self._text.prepare(sample), "pixels": self._image.prepare(sample)}

    def encode(self, batch: dict[str, Any]) -> Results:
        import torch

        image, text = self._image.encode(batch["pixels"])["pooled"], self._text.encode(batch)[self._text_vector]
        return {"score": torch.cosine_similarity(image.float(), text.float())}
