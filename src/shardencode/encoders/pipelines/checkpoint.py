"""A pipeline's files. Classes come from the installed libraries alone, never from a checkpoint."""

import contextlib
import posixpath
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from shardencode.encoders.file_choice import TOKENIZER_FILES, ModelRequest
from shardencode.encoders.model_files import ModelFiles
from shardencode.encoders.pretrained import quiet_transformers
from shardencode.errors import Error, UsageError, first_line

if TYPE_CHECKING:
    import torch

INDEX = "model_index.json"

UNUSED_PARTS = ("safety_checker", "feature_extractor", "watermarker")  # They see pictures that are never made here.
_PROCESSOR_FILES = (
    *TOKENIZER_FILES,
    *("chat_template.jinja", "chat_template.json", "processor_config.json"),
    *("preprocessor_config.json", "video_preprocessor_config.json"),
)


@dataclass(frozen=True)
class Checkpoint:
    """Its configs are fetched as they are needed."""

    index: ModelFiles  # With the model_index.json.
    where: str  # The table of the encoder that names it.

    @property
    def name(self) -> str:
        return str(self.index.config(INDEX).get("_class_name"))

    def classes(self) -> dict[str, Any]:
        """By part. A part that is left out silently could change the text, as SD3's T5 does."""
        import diffusers

        from shardencode.encoders.pipelines.stand_ins import Unknown

        libraries, classes = {"diffusers": diffusers, "transformers": quiet_transformers()}, {}
        for name, entry in self.index.config(INDEX).items():
            if _is_part(entry) and entry[0] and name not in UNUSED_PARTS and not name.startswith("_"):
                library = libraries.get(entry[0])
                # Some checkpoints give the module that a class of diffusers is in.
                found = getattr(library or diffusers, entry[1], None)
                if not isinstance(found, type) or not (library or issubclass(found, diffusers.ModelMixin)):
                    raise Unknown(f"its {name} is a {'.'.join(entry)}, which is no class of diffusers or transformers")
                classes[name] = found
        return classes

    def request(self, part: str, *, is_model: bool = False) -> ModelRequest:
        asked = self.index.request
        place = (asked.name, posixpath.join(asked.subfolder or "", part), self.index.revision)
        if is_model:
            return ModelRequest(*place, ("config.json",), ("model", "pytorch_model"))
        return ModelRequest(*place, _PROCESSOR_FILES)

    def processors(self) -> dict[str, ModelRequest]:
        """The tokenizers and their like."""
        import transformers

        own = {name: kind for name, kind in self.classes().items() if kind.__module__.startswith("transformers.")}
        return {n: self.request(n) for n, kind in own.items() if not issubclass(kind, transformers.PreTrainedModel)}

    def pipeline(
        self,
        files: Mapping[str, ModelFiles],
        real: Mapping[str, Any],
        device: "torch.device | None" = None,
        dtype: "torch.dtype | None" = None,
    ) -> Any:
        """`files` has those of the processors. All models but the `real` ones are stand-ins.

        With a `device` its results are stored, so a text encoder's stand-in fails if a caption calls for it after all.
        """
        import diffusers
        import torch

        from shardencode.encoders.pipelines.stand_ins import PICTURE_ENCODER, TextStandIn, Unknown, assembled

        diffusers.utils.logging.set_verbosity_error()
        pipeline_class = getattr(diffusers, self.name, None)
        if not (isinstance(pipeline_class, type) and issubclass(pipeline_class, diffusers.DiffusionPipeline)):
            raise Unknown(f"diffusers {diffusers.__version__} has no such pipeline, and a checkpoint's code is not run")
        parts = {name: value for name, value in self.index.config(INDEX).items() if not _is_part(value)}
        for name, kind in self.classes().items():
            with _building(f"its {name}"):
                parts[name] = real[name] if name in real else self._part(name, kind, files, dtype or torch.float32)
        for name, part in parts.items():
            if device and name != PICTURE_ENCODER and isinstance(getattr(part, "forward", None), TextStandIn):
                part.forward.fail_as(name)
        with _building("it"):
            return assembled(pipeline_class, parts, device or torch.device("cpu"))

    def _part(self, name: str, kind: Any, files: Mapping[str, ModelFiles], dtype: "torch.dtype") -> Any:
        import diffusers
        import transformers

        from shardencode.encoders.pipelines.stand_ins import Unknown, model_stand_in, text_stand_in

        is_text = issubclass(kind, transformers.PreTrainedModel)
        if name in files and not is_text:
            return kind.from_pretrained(files[name].folder, local_files_only=True, trust_remote_code=False)
        path = f"{name}/{'config.json' if is_text else kind.config_name}"
        if not (config := self.index.config_beside(path)):
            raise Unknown(f"it has no {path}")
        if is_text:
            return text_stand_in(name, lambda: kind(kind.config_class.from_dict(config)))
        build: Callable[[], Any] = partial(kind.from_config, config)
        return model_stand_in(name, build, dtype) if issubclass(kind, diffusers.ModelMixin) else build()

    @contextlib.contextmanager
    def establishing(self, what: str) -> Iterator[None]:
        from shardencode.encoders.pipelines.stand_ins import Unknown

        try:
            yield
        except Unknown as unknown:
            raise UsageError(
                f"{self.index.request.place} is a {self.name}, whose {what} cannot be established: {unknown}.\n"
                f"Check {self.where}, upgrade diffusers, or write a job of text, vae or your own encoders."
            ) from None


def _is_part(entry: Any) -> bool:
    return isinstance(entry, list) and len(entry) == 2 and all(isinstance(each, str | None) for each in entry)


@contextlib.contextmanager
def _building(what: str) -> Iterator[None]:
    from shardencode.encoders.pipelines.stand_ins import Unknown

    try:
        yield
    except (Unknown, Error, MemoryError):
        raise
    except Exception as error:
        raise Unknown(f"{what} cannot be built: {first_line(error):.200}") from error
