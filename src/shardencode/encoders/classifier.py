"""What a transformers classifier of pictures or of text gives for one label, as its `pipeline` does."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from PIL import Image

from shardencode.encoders.captions import CUT, sent
from shardencode.encoders.contract import EncoderSettings, Facts, LoadedEncoder, Results
from shardencode.encoders.file_choice import TOKENIZER_FILES, ModelRequest
from shardencode.encoders.offload import Offload, onto_device
from shardencode.encoders.pretrained import PretrainedSettings, from_pretrained, loading, quiet_transformers
from shardencode.encoders.text_model import LENGTH_WITHOUT_LIMIT, build_masks_without_waiting
from shardencode.encoders.tokens import check_vocabulary
from shardencode.errors import BadSample, UsageError
from shardencode.media.fields import as_names
from shardencode.media.kinds import KINDS, MediaKeys
from shardencode.media.reads import Read
from shardencode.options import attached, option
from shardencode.sample import Sample
from shardencode.wording import some, suggest

if TYPE_CHECKING:
    import torch

_MOST_STRETCH = 200  # A processor that resizes the short side would make a thin strip enormous.


class ClassifierSettings(PretrainedSettings):
    """`type = "classifier"`. The model's own processor or tokenizer prepares the samples."""

    label: int | str | None = None  # Its name or number. A model with one output needs none.
    image: str | None = None  # The input's field, in place of `input.image`.
    caption: bool | str | list[str] = False  # For a classifier of text: true, or a field in place of `input.text`.
    offload: Offload = option(default="auto", recipe=False)  # Whether layers wait in host memory.

    outputs: ClassVar = ("score",)
    configs: ClassVar = ("config.json", "preprocessor_config.json", "processor_config.json")

    kind: str = attached(default="image")  # What it reads, unless that is the caption.

    def check(self) -> None:
        if self.image and self.caption:
            raise UsageError(f"{self.where} has both image and caption, and a classifier reads one. Remove the other.")

    def reads(self) -> tuple[Read, ...]:
        if not self.caption:
            return (Read(self.kind, as_names(self.image)),)
        return (Read("text", () if self.caption is True else as_names(self.caption)),)

    def for_input(self, input: MediaKeys, kind: str) -> EncoderSettings:
        return self if self.image or self.caption else replace(self, kind=kind)

    def adapted(self, facts: Facts, loaded: LoadedEncoder) -> LoadedEncoder:
        from shardencode.encoders.by_frame import ByFrame

        return ByFrame(loaded, self.outputs, self.batch_size) if KINDS[self.kind].has_frames else loaded

    def model_requests(self) -> dict[str, ModelRequest]:
        tokenizer = ModelRequest(self.model, self.subfolder, self.revision, ("config.json", *TOKENIZER_FILES))
        return super().model_requests() | ({"tokenizer": tokenizer} if self.caption else {})

    def examine(self, facts: Facts) -> Facts:
        config = facts.files["model"].config()
        names = config.get("architectures") or ["timm's" if "architecture" in config else "unnamed"]
        of_text = any(name.endswith("ForSequenceClassification") for name in names)
        if not of_text and not any("ForImageClassification" in name for name in names):
            raise UsageError(
                f"{self.where}.model has no head that transformers knows to classify with: it is {some(names)}.\n"
                "Use a model that was trained to classify, or your own encoder class."
            )
        if of_text != bool(self.caption):
            way_out = f"Set {self.where}.caption = true." if of_text else f"Remove {self.where}.caption."
            raise UsageError(f"{self.where}.model classifies {'text' if of_text else 'pictures'}. {way_out}")
        unnamed = {str(number): f"LABEL_{number}" for number in range(config.get("num_labels", 2))}
        labels = {int(number): str(name) for number, name in (config.get("id2label") or unnamed).items()}
        number = self._number_among(labels)
        return replace(facts, details={"label": number}, published={"label": labels[number]})

    def load(self, facts: Facts, device: "torch.device") -> LoadedEncoder:
        import torch

        transformers, files = quiet_transformers(), facts.files["model"]
        model_class = getattr(transformers, f"AutoModelFor{'Sequence' if self.caption else 'Image'}Classification")

        def network() -> Any:
            model = from_pretrained(model_class, files, self.where, dtype=torch.float32, trust_remote_code=False)
            return onto_device(model, device, self.offload, self.where)

        with loading(files, self.where):
            if not self.caption:
                processor = transformers.AutoImageProcessor.from_pretrained(files.folder, trust_remote_code=False)
                return _OfPictures(facts, facts.shared(None, device, network), processor)
            build_masks_without_waiting()
            folder = facts.files["tokenizer"].folder
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                folder, padding_side="right", trust_remote_code=False
            )
            check_vocabulary(tokenizer, facts.files["tokenizer"], f"{self.where}.model")
            return _OfText(facts, facts.shared(None, device, network), tokenizer, device)

    def _number_among(self, labels: dict[int, str]) -> int:
        """A label such as ImageNet's "tabby, tabby cat" goes by either name too."""
        if self.label is None and len(labels) == 1:
            return next(iter(labels))
        if isinstance(self.label, int) and self.label in labels and str(self.label) not in labels.values():
            return self.label
        asked = str(self.label)
        found = [number for number, name in labels.items() if name == asked] or [
            number for number, name in labels.items() if asked.lower() in (name.lower(), *name.lower().split(", "))
        ]
        if self.label is not None and len(found) == 1:
            return found[0]
        if found[1:]:
            choices = some(f"{number} for {labels[number]}" for number in found)
            raise UsageError(f"{self.where}.label fits several of the model's. Give a number: {choices}.")
        nearest = suggest(asked, {part for name in labels.values() for part in name.split(", ")})
        cause = "is not set" if self.label is None else f"is {asked}, which the model lacks"
        way_out = nearest if self.label and nearest.endswith("?") else f"Its labels are {some(labels.values(), 20)}."
        raise UsageError(f"{self.where}.label {cause}. {way_out}")


class _LoadedClassifier(LoadedEncoder):
    """From logits to the score."""

    def __init__(self, facts: Facts, network: Any, processor: Any) -> None:
        self._network, self._processor, self._label = network, processor, facts.details["label"]
        self._read: Any = facts.settings.reads()[0]

    def _scores(self, **inputs: Any) -> "torch.Tensor":
        logits, config = self._network(**inputs).logits.float(), self._network.config
        if config.problem_type != "regression":
            is_each_by_itself = config.num_labels == 1 or config.problem_type == "multi_label_classification"
            logits = logits.sigmoid() if is_each_by_itself else logits.softmax(1)
        return logits[:, self._label]


class _OfPictures(_LoadedClassifier):
    """With an image processor."""

    def prepare(self, sample: Sample) -> Any:
        value = sample.decoder(*self._read).value
        if isinstance(value, Image.Image):
            return self._processed(value)
        return np.stack([self._processed(Image.fromarray(frame)) for frame in value])

    def _processed(self, image: Image.Image) -> Any:
        if max(image.size) > _MOST_STRETCH * min(image.size):
            raise BadSample(f"image too thin for a classifier: it has {image.width:,} x {image.height:,} pixels")
        return self._processor(images=image, return_tensors="pt")["pixel_values"][0].numpy()

    def encode(self, batch: "torch.Tensor") -> Results:
        return {"score": self._scores(pixel_values=batch)}


class _OfText(_LoadedClassifier):
    """With a tokenizer. A batch is padded to its longest caption."""

    def __init__(self, facts: Facts, network: Any, tokenizer: Any, device: "torch.device") -> None:
        super().__init__(facts, network, tokenizer)
        config, self._device = network.config.get_text_config(), device
        stated = tokenizer.model_max_length if tokenizer.model_max_length < 1 << 20 else LENGTH_WITHOUT_LIMIT
        self._limit = min(stated, max(getattr(config, "max_position_embeddings", 0), 0) or stated)
        # A language model finds a caption's end by the padding token of its config.
        self._can_pad = tokenizer.pad_token_id is not None and tokenizer.pad_token_id == config.pad_token_id

    def prepare(self, sample: Sample) -> dict[str, Any]:
        text = sample.decoder(*self._read).value
        tokens = dict(self._processor(text, truncation=True, max_length=self._limit))
        if len(tokens["input_ids"]) == self._limit < len(self._processor(text, verbose=False)["input_ids"]):
            sample.notes[CUT] = 1
        return {"tokens": tokens}

    def encode(self, batch: dict[str, Any]) -> Results:
        import torch

        pieces = [batch["tokens"]] if self._can_pad else [[each] for each in batch["tokens"]]
        padded = (self._processor.pad(piece, padding=self._can_pad, return_tensors="pt") for piece in pieces)
        inputs = ({name: sent(tensor, self._device) for name, tensor in piece.items()} for piece in padded)
        return {"score": torch.cat([self._scores(**each) for each in inputs])}
