"""What Dataset and Loader have in common: an opened output, and how its samples become a batch."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import safetensors.torch
import torch

from shardencode.errors import Error, UsageError
from shardencode.ledger.state import EMPTY_PROMPT
from shardencode.media.arrays import as_tensor
from shardencode.options import build
from shardencode.output import Chain, Output, Part
from shardencode.sinks.base import Forms, Row, is_trimmed
from shardencode.storage import Location, absolute
from shardencode.wording import suggest

Item = dict[str, Any]

_NEW_EMPTY_PROMPT = (
    f"To get it, run the same job on one sample with another --output, and copy that output's {EMPTY_PROMPT}."
)


class Contents:
    """The finished shards of an output, and its chosen fields. It holds no connection, so it may go to a worker."""

    fields: Forms  # Each field's kind and, for arrays, dtype and shape.
    recipe: dict[str, Any]  # The settings that the output was encoded with.
    encoders: dict[str, dict[str, Any]]  # What each encoder recorded.
    total: int  # The samples of all ranks.

    def _open(
        self,
        location: str | os.PathLike[str],
        storage: Mapping[str, Any] | None,
        fields: Sequence[str] | None,
        split: str | None,
        way_out: str | None,
    ) -> tuple[Chain, list[Part]]:
        """With the first shard's parts. Without a `way_out` to name, an unfinished output is taken as it is."""
        self._location = {**(storage or {}), "path": absolute(os.fspath(location))}
        chain = Chain(build(Location, self._location, "storage"))
        self._done = chain.finished(split, allow_unfinished=True)
        if way_out:
            chain.require_finished(way_out, split)
        fields = [fields] if isinstance(fields, str) else fields
        for name in set(fields or ()) - chain.fields.keys():
            raise UsageError(f"{chain.root} has no field {name}. {suggest(name, chain.fields)}")
        parts = chain.parts(self._done[0]) if self._done else []
        forms = {name: form for part in parts for name, form in part.receipt["fields"].items()}
        self.fields = {name: forms.get(name, {}) for name in fields or chain.fields}
        self.recipe, self.encoders = chain.merged("recipe"), chain.merged("encoders")
        self.total = sum(finished.count for finished in self._done)
        return chain, parts

    def _reopen(self) -> Chain:
        location = build(Location, self._location, "storage")
        location.store.assume_reachable()
        return Chain(location)

    @cached_property
    def empty_prompt(self) -> dict[str, torch.Tensor]:
        """The text encoders' fields for an empty caption, as a sample would have them."""
        chain, values, is_stored = self._reopen(), dict[str, torch.Tensor](), False
        for output in chain.outputs:
            own = _empty_prompt_of(output)
            is_stored |= bool(own)
            values |= {n: value for n, value in own.items() if n in self.fields and chain.fields[n] is output}
        if not is_stored:
            raise no_empty_prompt(chain.root)
        return values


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
    return values


def as_item(key: str, row: Row) -> Item:
    return {"__key__": key} | {name: as_tensor(v) if isinstance(v, np.ndarray) else v for name, v in row.items()}


def collate(samples: Sequence[Item], forms: Forms) -> Item:
    """Tensors of one shape are stacked, those of a trimmed field are padded first, and all else becomes a list."""
    batch: Item = {}
    for name in samples[0]:
        batch[name] = values = [sample[name] for sample in samples]
        if is_trimmed(forms.get(name, {})):
            batch[name] = torch.nn.utils.rnn.pad_sequence(values, batch_first=True)
            lengths = torch.tensor([len(value) for value in values], device="cpu")
            batch[f"{name}.mask"] = torch.arange(batch[name].shape[1], device="cpu") < lengths[:, None]
        elif all(isinstance(value, torch.Tensor) and value.shape == values[0].shape for value in values):
            batch[name] = torch.stack(values)
    return batch
