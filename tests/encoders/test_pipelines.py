"""What is found of a pipeline that nobody has seen: this one, with each of the traps that a new one might have."""

import diffusers
import pytest
import torch
from support import pipelines
from support.commands import cli

from shardencode.encoders.pipelines import survey
from shardencode.encoders.pipelines.conditioning import find_conditioning
from shardencode.encoders.pipelines.latents import find_latents
from shardencode.encoders.pipelines.stand_ins import Unknown, assembled, text_stand_in


class Denoiser(diffusers.ModelMixin, diffusers.ConfigMixin):
    @diffusers.configuration_utils.register_to_config
    def __init__(self, patch_size=4):
        super().__init__()

    def forward(self, latents, text, extra=None): ...


class NewPipeline(diffusers.DiffusionPipeline):
    def __init__(self, tokenizer, text_encoder, transformer, scheduler, vae):
        self.register_modules(tokenizer=tokenizer, text_encoder=text_encoder, transformer=transformer)
        self.register_modules(scheduler=scheduler, vae=vae)

    def encode_prompt(self, prompt, length=5):
        ids = self.tokenizer(prompt, padding="max_length", max_length=length, truncation=True, return_tensors="pt")
        return self.text_encoder(ids.input_ids).last_hidden_state

    def __call__(self, prompt, length=9):
        states = self.encode_prompt(self.written(prompt), length)
        negative_states = self.encode_prompt("", length)
        latents = torch.randn(1, 4, 8, 8)
        both = torch.cat([self.negative(negative_states), self.changed(states)])
        noise = self.transformer(latents, both, self.extra(prompt))[0]
        self.vae.decode(self.unscaled(self.scheduler.step(noise, 0, latents)[0]))

    written = negative = changed = unscaled = staticmethod(lambda value: value)
    extra = staticmethod(lambda prompt: None)


def found(**changes):
    kind = type("NewPipeline", (NewPipeline,), {name: staticmethod(change) for name, change in changes.items()})
    parts = {"tokenizer": pipelines.tokenizer(), "text_encoder": text_stand_in("text_encoder", pipelines.t5)}
    parts |= {"transformer": Denoiser(), "scheduler": diffusers.DDIMScheduler(), "vae": pipelines.kl()}
    pipeline = assembled(kind, parts, torch.device("cpu"))
    text = find_conditioning(pipeline, {}, has_picture=False)
    return text, find_latents(pipeline, text.call)


def test_the_call_decides_the_length_the_names_the_scaling_and_the_patch():
    shift = torch.tensor([1.0, -2.0, 0.0, 0.5])
    text, latents = found(unscaled=lambda z: z / 0.25 + shift[:, None, None])
    assert text.shapes() == {"states": (9, 16)} and text.outputs["states"].negative == (1, 0)
    assert (latents.scaling.scale, latents.scaling.shift) == ([0.25], shift.tolist())
    assert (latents.side, latents.patch) == (8, 4)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"changed": lambda states: states * 2}, "does not get states as encode_prompt gives it"),
        ({"changed": lambda states: states.mul_(2)}, "does not get states as encode_prompt gives it"),
        ({"negative": torch.zeros_like}, "does not get states as encode_prompt gives it"),
        ({"extra": lambda prompt: torch.tensor([ord(c) for c in prompt])}, "extra depends on the caption"),
        ({"written": lambda prompt: "a"}, "the same for two captions"),
        ({"unscaled": torch.sinh}, "more than a factor and a shift"),
        ({"unscaled": lambda z: z.clamp(-3, 3)}, "more than a factor and a shift"),
        ({"unscaled": lambda z: z + torch.arange(8) / 7}, "more than a factor and a shift"),
        ({"unscaled": lambda z: z + torch.arange(8)}, "more than a factor and a shift"),
        ({"unscaled": lambda z: z + torch.randn_like(z) / 10}, "more than a factor and a shift"),
        ({"unscaled": lambda z: z.flip(1)}, "more than a factor and a shift"),
    ],
)
def test_what_cannot_be_stored_rightly_is_named(changes, words):
    with pytest.raises(Unknown, match=words):
        found(**changes)


@pytest.mark.slow
def test_the_survey_accepts_fifty_pipelines_that_start_from_text(monkeypatch):
    classes = {name: kind for name, kind in survey.pipeline_classes().items() if survey.needs_only_text(kind)}
    classes = {name: kind for name, kind in classes.items() if ".deprecated." not in kind.__module__}
    monkeypatch.setattr(survey, "pipeline_classes", lambda: classes)
    lines = cli("pipelines").out.splitlines()
    assert sum(line.startswith(("tested", "accepted")) for line in lines) >= 50
    assert {"tested   FluxPipeline", "accepted WanPipeline", "refused  IFPipeline: it has no vae"} <= set(lines)
