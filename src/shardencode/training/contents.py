"""What Dataset and Loader have in common: an opened output, and how its samples become a batch."""

import hashlib
import json
import os
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import safetensors.torch
import torch

from shardencode.errors import Error, UsageError
from shardencode.ledger.state import EMPTY_PROMPT
from shardencode.media.arrays import as_tensor
from shardencode.options import build
from shardencode.output import Chain, Output, forms_of
from shardencode.sinks.base import Forms, Row, is_trimmed
from shardencode.sinks.fields import is_output
from shardencode.storage import Location, absolute
from shardencode.wording import suggest

Item = dict[str, Any]
OneOrMore = str | Sequence[str] | None

_NEW_EMPTY_PROMPT = (
    f"To get it, run the same job on one sample with another --output, and copy that output's {EMPTY_PROMPT}."
)


class Contents:
    """The finished shards of an output, in the chosen splits. It holds no connection, so it may go to a worker."""

    def __init__(
        self,
        location: str | os.PathLike[str],
        storage: Mapping[str, Any] | None,
        split: OneOrMore,
        *,
        shuffles: bool,
        way_out: str | None,
    ) -> None:
        """Without a `way_out` to name, an unfinished output is taken as it is."""
        self._location = {**(storage or {}), "path": absolute(os.fspath(location))}
        chain = Chain(build(Location, self._location, "storage"))
        self.root, self.splits = chain.root, sorted({shard.split for shard in chain.plan})
        chosen = listed(split) or self._usual_splits(shuffles)
        for name in chosen or (None,):
            chain.finished(name, allow_unfinished=True)
            if way_out:
                chain.require_finished(way_out, name)
        self.done = [each for each in chain.finished(allow_unfinished=True) if not chosen or each.shard.split in chosen]
        self.total = sum(finished.count for finished in self.done)
        forms = forms_of(chain.parts(self.done[0])) if self.done else {}
        self.forms: Forms = {name: forms.get(name, {}) for name in chain.fields}
        self.recipe, self.encoders = chain.merged("recipe"), chain.merged("encoders")
        self.fields = chain.definitions
        self.recipes = {name: output.manifest["recipe"] for name, output in chain.fields.items()}  # By field.

    def _usual_splits(self, shuffles: bool) -> list[str]:
        if not shuffles or len(self.splits) < 2:
            return []
        if "train" not in self.splits:
            raise UsageError(
                f"{self.root} has the splits {', '.join(self.splits)}, and none is train.\n"
                f"Name one, as in split={self.splits[0]!r}, or a list of those to mix."
            )
        return ["train"]

    def chosen(self, fields: OneOrMore) -> Forms:
        for name in set(listed(fields)) - self.forms.keys():
            raise UsageError(f"{self.root} has no field {name}. {suggest(name, self.forms)}")
        return {name: self.forms[name] for name in listed(fields) or self.forms}

    def settings(self, field: str, encoder: str) -> dict[str, Any]:
        """The keys of that encoder, in the output that holds the field."""
        table = f"encoders.{encoder}."
        own = {key: value for key, value in self.recipes[field].items() if value is not None}
        return {key.removeprefix(table): value for key, value in own.items() if key.startswith(table)}

    def is_free(self, field: str) -> bool:
        """An own encoder declares no shapes, so only its values tell them, and no axis is known to be one to pad."""
        return "shape" in self.forms[field] and "code_hash" in self.settings(
            field, self.fields[field].value.split(".")[0]
        )

    def padded(self, forms: Forms) -> list[str]:
        return [name for name, form in forms.items() if is_trimmed(form) and self._takes_padding(name)]

    def _takes_padding(self, field: str) -> bool:
        """A denoiser that cannot be told to ignore rows needs batches of one length."""
        encoder, _, output = self.fields[field].value.partition(".")
        described = self.encoders.get(encoder, {}).get("outputs", {}).get(output, {})
        return described.get("takes_padding", True) and not self.is_free(field)

    def outputs_by_encoder(self) -> dict[str, dict[str, str]]:
        """For each encoder, the field that holds each of its stored outputs."""
        found: dict[str, dict[str, str]] = {}
        for field in self.fields.values():
            if is_output(field.value):
                encoder, _, output = field.value.partition(".")
                found.setdefault(encoder, {})[output] = field.name
        return found

    def open(self) -> Chain:
        location = build(Location, self._location, "storage")
        location.store.assume_reachable()
        return Chain(location)

    @cached_property
    def stored_empty_prompt(self) -> dict[str, torch.Tensor]:
        """By field, and as `+ENCODER.OUTPUT` what is added to a JSON field."""
        chain, values = self.open(), dict[str, torch.Tensor]()
        for output in chain.outputs:
            values |= {
                n: value for n, value in _empty_prompt_of(output).items() if chain.fields.get(n, output) is output
            }
        if not values:
            raise no_empty_prompt(chain.root)
        return values


class Described:
    """What Dataset and Loader tell of their output."""

    fields: Forms  # Each field's kind and, for arrays, dtype and shape.
    recipe: dict[str, Any]  # The settings that the output was encoded with.
    encoders: dict[str, dict[str, Any]]  # What each encoder recorded.
    total: int  # The samples of all ranks.

    def _describe(self, contents: Contents, fields: Forms, total: int) -> None:
        self._contents, self.fields, self.total = contents, fields, total
        self.recipe, self.encoders = contents.recipe, contents.encoders

    @property
    def empty_prompt(self) -> dict[str, torch.Tensor]:
        """The text encoders' fields for an empty caption, as a sample would have them."""
        return {name: value for name, value in self._contents.stored_empty_prompt.items() if name in self.fields}


def listed(names: OneOrMore) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())


def no_empty_prompt(root: str) -> UsageError:
    return UsageError(
        f"{root} holds no empty prompt. It is stored when a job with a built-in text encoder encodes a shard.\n"
        + _NEW_EMPTY_PROMPT
    )


def _empty_prompt_of(output: Output) -> dict[str, torch.Tensor]:
    store = output.ledger.store
    if (data := store.read(EMPTY_PROMPT)) is None:
        return {}
    try:
        values = safetensors.torch.load(data)
    except safetensors.SafetensorError as error:
        raise Error(f"{store.url(EMPTY_PROMPT)} is damaged: {error}.\n{_NEW_EMPTY_PROMPT}") from None
    start = 8 + int.from_bytes(data[:8], "little")
    stated = json.loads(data[8:start]).get("__metadata__", {}).get("sha256")
    if stated and stated != hashlib.sha256(data[start:]).hexdigest():
        raise Error(f"{store.url(EMPTY_PROMPT)} is damaged: its checksum is wrong.\n{_NEW_EMPTY_PROMPT}")
    return values | {name: torch.zeros_like(values[name]) for name in output.zeroed_fields() & values.keys()}


def as_item(key: str, row: Row) -> Item:
    return {"__key__": key} | {name: as_tensor(v) if isinstance(v, np.ndarray) else v for name, v in row.items()}


def collate(samples: Sequence[Item], padded: Collection[str]) -> Item:
    """Tensors of one shape are stacked, those of a trimmed field are padded first, and all else becomes a list."""
    batch: Item = {}
    for name in samples[0]:
        batch[name] = values = [sample[name] for sample in samples]
        if name in padded:
            batch[name] = torch.nn.utils.rnn.pad_sequence(values, batch_first=True)
            lengths = torch.tensor([len(value) for value in values], device="cpu")
            batch[f"{name}.mask"] = torch.arange(batch[name].shape[1], device="cpu") < lengths[:, None]
        elif all(isinstance(value, torch.Tensor) and value.shape == values[0].shape for value in values):
            batch[name] = torch.stack(values)
    return batch
