"""Models of the real classes and configs, which have no weights and compute nothing."""

import inspect
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from diffusers.models.modeling_utils import no_init_weights
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

PICTURE_ENCODER = "image_encoder"  # The one transformers model that is not of the text.

_PRIME = 65521  # The stand-in's states are whole numbers below it, and so the same on every machine.


class Unknown(Exception):
    """What could not be established of a pipeline."""


class Rewrites(Unknown):
    """A language model writes another caption."""


def hollow(build: Callable[[], Any], dtype: torch.dtype = torch.float32) -> Any:
    """Each tensor is a view of one number. On the meta device itself, a pipeline would move its own tensors there."""
    with torch.device("meta"), no_init_weights():
        model = build()
    one = torch.ones((), dtype=dtype)
    for module in model.modules():
        for tensors in (module._parameters, module._buffers):
            for name, like in tensors.items():
                if like is not None and like.is_meta:
                    view = one.expand(like.shape)
                    tensors[name] = torch.nn.Parameter(view, False) if tensors is module._parameters else view
    return model.eval()


def unusable(name: str, model: Any) -> Any:
    """A hollow model's results would mean nothing, so whatever is not replaced must not run."""

    def refuse(*_: Any) -> NoReturn:
        raise Unknown(f"it runs {name} in a way of its own")

    def generate(*_: Any, **__: Any) -> NoReturn:
        raise Rewrites(f"it has {name} generate tokens")

    for module in model.modules():
        if isinstance(module, torch.nn.Linear | torch.nn.Embedding | torch.nn.modules.conv._ConvNd):
            module.register_forward_pre_hook(refuse)
    model.generate = generate
    return model


class TextStandIn:
    """In place of a transformers model's `forward`. Its states differ wherever the real model's could."""

    def __init__(self, model: Any) -> None:
        self._names = list(inspect.signature(type(model).forward).parameters)[1:]
        config = model.config.get_text_config()
        self._width, self._layers = config.hidden_size, config.num_hidden_layers
        self._projection = config.projection_dim if type(model).__name__.endswith("WithProjection") else None
        self.was_called, self._unexpected = False, ""

    def fail_as(self, name: str) -> None:
        self._unexpected = name

    def __call__(self, *arguments: Any, **named: Any) -> ModelOutput:
        if self._unexpected:
            raise Unknown(f"this caption needs {self._unexpected}, which no other did, and which is not loaded")
        self.was_called = True
        given = {
            name: v for name, v in (dict(zip(self._names, arguments, strict=False)) | named).items() if v is not None
        }
        is_bright = int(given["pixel_values"].float().mean() > 0) if "pixel_values" in given else 0
        ids = given.get("input_ids", torch.zeros(1, 4, dtype=torch.long))
        places = torch.arange(1, ids.shape[1] + 1)
        whole = ((ids + 1) * places * given.get("attention_mask", places).ne(0)).sum(1, keepdim=True) + is_bright
        rows = (whole * 31 + ids * 257 + places * 1031) % _PRIME
        columns = torch.arange(max(self._width + self._layers + 1, self._projection or 0)) * 17
        table = ((rows[..., None] + columns) % _PRIME + 1).float()
        *states, last = (table[..., at : at + self._width] for at in range(self._layers + 2))
        projected = {"text_embeds": table[:, 0, : self._projection] + 1} if self._projection else {}
        return ModelOutput(
            **projected, last_hidden_state=last, pooler_output=last[:, 0] + 2, hidden_states=tuple(states)
        )


def text_stand_in(name: str, build: Callable[[], Any]) -> Any:
    model = unusable(name, hollow(build))
    stand_in = TextStandIn(model)
    for module in model.modules():
        if isinstance(module, PreTrainedModel):  # A pipeline may go past the head, to the model inside.
            module.forward = stand_in
    return model


def is_denoiser(name: str) -> bool:
    return "transformer" in name or "unet" in name


def model_stand_in(name: str, build: Callable[[], Any], dtype: torch.dtype = torch.float32) -> Any:
    """For one of diffusers' models. `calls.watch` answers for the VAE and the denoisers."""
    model = hollow(build, dtype)
    return model if name == "vae" or is_denoiser(name) else unusable(name, model)


def assembled(pipeline_class: type, parts: dict[str, Any], device: torch.device) -> Any:
    """The stand-ins stay on the CPU, so the pipeline is told its device."""
    own = type(pipeline_class.__name__, (pipeline_class,), {"device": device, "_execution_device": device})
    wanted = inspect.signature(pipeline_class).parameters
    absent = {name: None for name, each in wanted.items() if each.default is each.empty}
    pipeline = own(**absent | {name: part for name, part in parts.items() if name in wanted})
    pipeline.set_progress_bar_config(disable=True)
    return pipeline
