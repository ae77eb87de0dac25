"""What the encoders with published weights share."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from shardencode.encoders.contract import EncoderSettings, Facts
from shardencode.encoders.file_choice import VARIANTS, ModelRequest
from shardencode.encoders.model_files import ModelFiles
from shardencode.errors import Error, UsageError, first_line
from shardencode.options import option
from shardencode.wording import some

if TYPE_CHECKING:
    import torch


class PretrainedSettings(EncoderSettings):
    """The keys that name a model. The recipe holds the hash of its files in their place."""

    model: str = option(recipe=False)  # A Hub id or a folder.
    subfolder: str | None = option(default=None, recipe=False)  # Within that.
    revision: str | None = option(default=None, recipe=False)  # On the Hub.

    configs: ClassVar[tuple[str, ...]] = ("config.json",)  # The files to fetch, besides the weights.
    weights: ClassVar[tuple[str, ...]] = ("model", "pytorch_model")  # Their stems, best first.

    def model_requests(self) -> dict[str, ModelRequest]:
        return {"model": ModelRequest(self.model, self.subfolder, self.revision, self.configs, self.weights)}


@contextlib.contextmanager
def loading(files: ModelFiles, where: str) -> Iterator[None]:
    """Turns whatever the model's library makes of a wrong or damaged checkpoint into a message."""
    import torch

    try:
        yield
    except (Error, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        cause = first_line(error)
        if "Weights only load failed" in cause:
            cause = "it holds pickled objects besides tensors, which are never loaded"
        raise Error(f"cannot load {files.folder}: {cause}\nCheck {where}.model and .type.") from None


def from_pretrained(
    model_class: Any, files: ModelFiles, where: str, unused: tuple[str, ...] = (), **settings: Any
) -> Any:
    """transformers and diffusers would fill a missing tensor with random numbers. Only `unused` ones may be missing."""
    model, missing = load_checkpoint(model_class, files, **settings)
    refuse_missing([name for name in missing if not name.startswith(unused)], files, where)
    return model


def load_checkpoint(model_class: Any, files: ModelFiles, **settings: Any) -> tuple[Any, list[str]]:
    """The model, from the very files that were hashed, and the names of the tensors that they lack."""
    variant = next((variant for variant in VARIANTS if any(f".{variant}." in name for name in files.names)), None)
    is_safe = any(name.endswith(".safetensors") for name in files.names)
    model, report = model_class.from_pretrained(
        files.folder,
        variant=variant,
        use_safetensors=is_safe,
        local_files_only=True,
        output_loading_info=True,
        **settings,
    )
    return model.eval().requires_grad_(False), sorted(report["missing_keys"])


def weights_dtype(facts: Facts, device: "torch.device") -> "torch.dtype":
    """Large models fit only with half-size weights, and autocast alone would keep them in fp32."""
    import torch

    return {"fp16": torch.float16, "bf16": torch.bfloat16}.get(facts.precision_on(device.type), torch.float32)


def refuse_missing(tensors: Sequence[str], files: ModelFiles, where: str) -> None:
    if tensors:
        raise UsageError(
            f"{files.folder} lacks the tensors {some(tensors, 3)}.\n"
            f"Check {where}.model, and that this model has the outputs that the job stores."
        )


def quiet_transformers() -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers
