"""Sentence embeddings through sentence-transformers."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

from shardencode.encoders.captions import CaptionSettings, LoadedCaptionEncoder, sent
from shardencode.encoders.contract import Facts, Results
from shardencode.encoders.file_choice import MODULES, ModelRequest, modules_in
from shardencode.encoders.offload import Offload, onto_device
from shardencode.encoders.pretrained import from_pretrained, loading, quiet_transformers, weights_dtype
from shardencode.encoders.text_model import build_masks_without_waiting
from shardencode.encoders.tokens import check_vocabulary
from shardencode.errors import UsageError, need_extra
from shardencode.options import option
from shardencode.sample import Sample

if TYPE_CHECKING:
    import torch


class SentenceSettings(CaptionSettings):
    """`type = "sentence"`."""

    max_length: int | None = option(default=None, minimum=2)  # Captions are cut to so many tokens.
    offload: Offload = option(default="auto", recipe=False)  # Whether layers wait in host memory.

    outputs: ClassVar = ("pooled", "count")
    integer_outputs: ClassVar = ("count",)
    configs: ClassVar = (MODULES,)

    def model_requests(self) -> dict[str, ModelRequest]:
        need_extra("sentence_transformers", "sentence", f'{self.where}.type = "sentence"')
        return super().model_requests()

    def examine(self, facts: Facts) -> Facts:
        self.check_stored(facts)
        files = facts.files["model"]
        kind = files.config("config_sentence_transformers.json").get("model_type", "SentenceTransformer")
        if kind != "SentenceTransformer":
            raise UsageError(f"{self.where}.model is a {kind}, and not a SentenceTransformer. Write your own encoder.")
        for module in modules_in(files.folder / MODULES):
            if not module["type"].startswith("sentence_transformers."):
                raise UsageError(
                    f"{self.where}.model needs the code of {module['type']}, and a checkpoint's code is never run. "
                    "Load it in your own encoder class."
                )
        return replace(facts, has_empty_prompt=True, has_weights_in_precision=True)

    def load_for_one(self, facts: Facts, device: "torch.device") -> "LoadedSentence":
        build_masks_without_waiting()
        dtype = weights_dtype(facts, device)
        model = facts.shared(
            (dtype, self.max_length),
            device,
            lambda: onto_device(self._model(facts, dtype), device, self.offload, self.where),
        )
        return LoadedSentence(self, model, device)

    def _model(self, facts: Facts, dtype: "torch.dtype") -> Any:
        from sentence_transformers import SentenceTransformer

        transformers, files = quiet_transformers(), facts.files["model"]
        with loading(files, self.where):
            settings = {"device": "cpu", "local_files_only": True, "model_kwargs": {"dtype": dtype}}
            model = SentenceTransformer(str(files.folder), **settings)
            network = getattr(model[0], "auto_model", None)
            if isinstance(network, transformers.PreTrainedModel):
                # sentence-transformers does not say which tensors it has made up, so ask transformers.
                own = replace(files, folder=files.folder / modules_in(files.folder / MODULES)[0]["path"])
                from_pretrained(type(network), own, self.where, ("pooler.",), config=network.config)
                check_vocabulary(model.tokenizer, files, f"{self.where}.model")
                limit = getattr(network.config, "max_position_embeddings", None)
                if self.max_length and limit and self.max_length > limit:
                    raise UsageError(f"{self.where}.max_length is over the model's {limit} positions. Lower it.")
            if self.max_length:
                model.max_seq_length = self.max_length
        return model.eval().requires_grad_(False)


class LoadedSentence(LoadedCaptionEncoder):
    """The steps of the library's `encode`, less its waits for the GPU. How it tokenises depends on the whole batch."""

    def __init__(self, settings: SentenceSettings, model: Any, device: "torch.device") -> None:
        super().__init__(settings)
        self._model, self._device, self._normalizes = model, device, settings.normalize
        self._prompt = settings.prefix or model.prompts.get(model.default_prompt_name)

    def prepare_caption(self, caption: str, sample: Sample) -> dict[str, Any]:
        return {"text": caption}

    def encode(self, batch: dict[str, Any]) -> Results:
        import torch

        features = self._model.preprocess(batch["text"], prompt=self._prompt)
        features = {k: sent(v, self._device) if isinstance(v, torch.Tensor) else v for k, v in features.items()}
        pooled = self._model(features)["sentence_embedding"][:, : self._model.truncate_dim].float()
        return {"pooled": torch.nn.functional.normalize(pooled, dim=-1) if self._normalizes else pooled}
