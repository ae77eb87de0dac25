"""What a diffusers pipeline gives its denoiser for a caption, by the pipeline's own code."""

import inspect
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

from PIL import Image

from shardencode.encoders.captions import CUT
from shardencode.encoders.contract import Facts, Fetch, LoadedEncoder, Results
from shardencode.encoders.file_choice import ModelRequest
from shardencode.encoders.model_files import ModelFiles
from shardencode.encoders.offload import Offload, onto_device
from shardencode.encoders.pipelines.checkpoint import INDEX, Checkpoint
from shardencode.encoders.pretrained import PretrainedSettings, from_pretrained, loading, weights_dtype
from shardencode.encoders.t5 import tune_t5
from shardencode.errors import Error, UsageError, need_extra
from shardencode.media.fields import as_names
from shardencode.media.reads import Read
from shardencode.options import as_json, attached, keys_of, option
from shardencode.sample import Sample
from shardencode.wording import suggest

if TYPE_CHECKING:
    import torch

    from shardencode.encoders.pipelines.conditioning import Conditioning
    from shardencode.encoders.pipelines.latents import LatentSpace
    from shardencode.encoders.pipelines.limits import TokenLimit

_PUBLISHED = ("argument", "batch_axis", "padded_rows", "takes_padding")
_OURS = ("prompt", "prompt_2", "prompt_3", "prompt_4", "output_type", "latents")  # Arguments that a job may not set.


@dataclass(frozen=True)
class Pipeline:
    """What calling a checkpoint's pipeline has shown."""

    checkpoint: Checkpoint  # Its index.
    processors: Mapping[str, ModelFiles]  # Its tokenizers and their like.
    text: "Conditioning"  # What its denoiser gets.
    limits: tuple["TokenLimit", ...]  # Where it cuts a caption.
    _latents: dict[Any, "LatentSpace"] = field(default_factory=dict)  # By VAE.

    def latents(self, key: Any, load_vae: Any, *, is_source: bool) -> "LatentSpace":
        """With the real VAE, because some have their statistics among their weights."""
        from shardencode.encoders.pipelines.latents import find_latents

        if (key, is_source) not in self._latents:
            with self.checkpoint.establishing("scaling of latents"):
                pipeline = self.checkpoint.pipeline(self.processors, {"vae": load_vae()})
                self._latents[key, is_source] = find_latents(pipeline, self.text.call, is_source=is_source)
        return self._latents[key, is_source]


class PromptSettings(PretrainedSettings):
    """`type = "prompt"`. Its other keys are arguments of the pipeline's call."""

    caption: str | list[str] | None = None  # The input's field, in place of `input.text`.
    image: str | None = None  # The field of the picture that the prompt takes too.
    offload: Offload = option(default="auto", recipe=False)  # Whether layers wait in host memory.

    other_keys: Mapping[str, Any] = attached(default=None)

    takes_any_key: ClassVar = True  # Those that the class does not know become `other_keys`.
    keeps_dtype: ClassVar = True
    must_discover: ClassVar = True

    def recipe(self, *, defaults: bool = False) -> dict[str, Any]:
        others = {} if defaults else {f"{self.where}.{key}": as_json(value) for key, value in self.other_keys.items()}
        return super().recipe(defaults=defaults) | others

    def reads(self) -> tuple[Read, ...]:
        return (Read("text", as_names(self.caption)), *([Read("image", as_names(self.image))] if self.image else []))

    def discover(self, fetch: Fetch) -> Pipeline:
        need_extra("diffusers", "diffusers", f'{self.where}.type = "prompt"')
        if not self.model:
            raise UsageError("this job needs --model: the Hub id or the folder of a diffusers pipeline.")
        checkpoint = Checkpoint(fetch("model", self._index), self.where)

        from shardencode.encoders.pipelines.conditioning import find_conditioning
        from shardencode.encoders.pipelines.limits import find_limits

        with checkpoint.establishing("text"):
            processors = {name: fetch(name, request) for name, request in checkpoint.processors().items()}
            pipeline = checkpoint.pipeline(processors, {})
            self._check_arguments(checkpoint.name, inspect.signature(pipeline.__call__).parameters)
            text = find_conditioning(pipeline, self.other_keys, has_picture=bool(self.image))
            limits = find_limits(pipeline, text)
        if text.takes_picture and not self.image:
            raise UsageError(
                f"the prompt of {checkpoint.name} also takes the source picture.\n"
                f"Name its field in {self.where}.image. docs/models.md has a job for editing sets."
            )
        if self.image and not text.takes_picture:
            raise UsageError(f"the prompt of {checkpoint.name} takes no picture. Remove {self.where}.image.")
        return Pipeline(checkpoint, processors, text, limits)

    def _check_arguments(self, pipeline: str, known: Collection[str]) -> None:
        for key in [*self.other_keys, *(["image"] if self.image else [])]:
            if key not in known:
                hint = suggest(key, [*known, *keys_of(self)]) if key != "image" else "Remove it."
                raise UsageError(f"{self.where}.{key} is no argument of {pipeline}. {hint}")
            if key in _OURS or key.endswith("_per_prompt"):
                raise UsageError(f"{self.where}.{key} cannot be set: each sample gives one caption. Remove it.")

    @property
    def _index(self) -> ModelRequest:
        return ModelRequest(self.model, self.subfolder, self.revision, (INDEX,))

    @property
    def outputs(self) -> tuple[str, ...]:  # type: ignore[override]
        return (*self.usual_outputs(), *self.row_counts().values())

    def usual_outputs(self) -> tuple[str, ...]:
        return tuple(self.findings.text.shapes()) if self.findings else ("prompt_embeds",)

    def row_counts(self) -> dict[str, str]:
        shapes = self.findings.text.shapes() if self.findings else {}
        return {name: f"{name}_rows" for name, shape in shapes.items() if shape[:1] == (-1,)}

    def model_requests(self) -> dict[str, ModelRequest]:
        found: Pipeline = self.findings
        requests = {"model": self._index} | {name: files.request for name, files in found.processors.items()}
        return requests | {name: found.checkpoint.request(name, is_model=True) for name in found.text.models}

    def examine(self, facts: Facts) -> Facts:
        import diffusers

        name, text = self.findings.checkpoint.name, self.findings.text
        outputs = {out: {key: getattr(each, key) for key in _PUBLISHED} for out, each in text.outputs.items()}
        return replace(
            facts,
            decided={"probe": text.probe},
            published=as_json({"pipeline": name, "diffusers": diffusers.__version__, "outputs": outputs}),
            has_empty_prompt=not text.negative_varies and not text.takes_picture,
            has_weights_in_precision=True,
            gpu_precision="tf32" if "unet" in facts.files["model"].config(INDEX) else "bf16",  # As they are run.
        )

    def load(self, facts: Facts, device: "torch.device") -> "LoadedPrompt":
        from shardencode.encoders.pipelines.batching import Batched

        found: Pipeline = self.findings
        dtype, classes = weights_dtype(facts, device), found.checkpoint.classes()

        def text_encoder(name: str) -> Any:
            with loading(files := facts.files[name], self.where):
                model = tune_t5(from_pretrained(classes[name], files, self.where, ("lm_head.",), dtype=dtype))
            model = onto_device(model, device, self.offload, f"{self.where}.{name}")
            model.forward = Batched(model)
            return model

        models = {
            name: facts.shared((facts.files[name].sha256, dtype), device, partial(text_encoder, name))
            for name in found.text.models
        }
        with found.checkpoint.establishing("text"):
            pipeline = found.checkpoint.pipeline(found.processors, models, device, dtype)
        return LoadedPrompt(self, pipeline, [model.forward for model in models.values()], device, facts.needed())


class LoadedPrompt(LoadedEncoder):
    """A pipeline whose text encoders are real."""

    def __init__(
        self, settings: PromptSettings, pipeline: Any, models: list[Any], device: "torch.device", needed: set[str]
    ) -> None:
        import torch

        self._settings, self._pipeline, self._models, self._device = settings, pipeline, models, device
        self._text: Conditioning = settings.findings.text
        self._wants_negative = bool(needed & (self._text.shapes().keys() - self._text.outputs.keys()))
        self._has_kept_negative = self._text.takes_picture
        self.encode = torch.compiler.disable(self.encode)  # type: ignore[method-assign]

    def prepare(self, sample: Sample) -> dict[str, Any]:
        prepared = {"caption": sample.decoder("text", as_names(self._settings.caption)).value}
        if any(limit.cuts(prepared["caption"]) for limit in self._settings.findings.limits):
            sample.notes[CUT] = 1
        if self._settings.image:  # Not as an array, whose shape would split the batches.
            picture = sample.decoder("image", as_names(self._settings.image)).value
            prepared["picture"] = [list(picture.size), picture.tobytes()]
        return prepared

    def prepare_empty_prompt(self, sample: Sample) -> dict[str, Any]:
        return {"caption": "", "is_negative": True}

    def encode(self, batch: dict[str, Any]) -> Results:
        import torch

        from shardencode.encoders.pipelines.batching import together

        pictures = batch.get("picture") or [None] * len(batch["caption"])
        calls = [
            partial(self._values, *each, "is_negative" in batch)
            for each in zip(batch["caption"], pictures, strict=True)
        ]
        with torch.autocast(self._device.type, enabled=False):  # The weights' type is the precision.
            if not self._has_kept_negative:
                together([partial(self._values, "", None, True)], self._models, keep=True)
                self._has_kept_negative = True
            samples = together(calls, self._models)
        results, shapes = {}, self._text.shapes()
        for name in samples[0]:
            values = [sample[name].to(self._device) for sample in samples]
            self._check(name, shapes[name], values)
            results[name] = torch.nn.utils.rnn.pad_sequence(values, batch_first=True)
            results[f"{name}_rows"] = torch.tensor([len(value) for value in values], device=self._device)
        return results

    def _values(self, caption: str, picture: Any, is_negative: bool) -> Results:
        from shardencode.encoders.pipelines.calls import prompt_results

        text, image = self._text, picture and Image.frombytes("RGB", tuple(picture[0]), picture[1])
        count = text.calls(with_negative=is_negative or self._wants_negative)
        results = prompt_results(self._pipeline, text.call, caption, image, count)
        negative = text.values(results, is_negative=True) if self._wants_negative else {}
        return text.values(results, is_negative=is_negative) | {f"negative_{n}": value for n, value in negative.items()}

    def _check(self, name: str, planned: tuple[int, ...], values: list["torch.Tensor"]) -> None:
        for shape in {tuple(value.shape) for value in values}:
            if len(shape) != len(planned) or any(a not in (-1, b) for a, b in zip(planned[:-1], shape, strict=False)):
                raise Error(
                    f"{self._settings.findings.checkpoint.name} gave {name} the shape {shape}, and with stand-ins for "
                    f"its models {planned}, so its text cannot be established.\nUse text or your own encoders."
                )
