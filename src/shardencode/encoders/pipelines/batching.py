"""A pipeline's code runs for one caption at a time, so that no value depends on the batch. Its models run in batches.

A call that needs a model's answer leaves its question and is given up. Once all have asked, the model answers them
together, and the calls start again.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, TypeVar

import torch
from torch.nn import functional as F

T = TypeVar("T")

# A language model's head costs as much as several layers.
_UNUSED: dict[str, Any] = {"logits_to_keep": 1, "use_cache": False}


class _Waiting(BaseException):
    """It is no `Exception`, because a pipeline may catch those."""


class Batched:
    """In place of a transformers model's `forward`."""

    def __init__(self, model: Any) -> None:
        self._forward, self._names = model.forward, list(inspect.signature(type(model).forward).parameters)[1:]
        self._asked: dict[Hashable, dict[Hashable, dict[str, Any]]] = defaultdict(dict)  # By batch.
        self._answers: dict[Hashable, tuple[Any, int, int]] = {}  # The batch's output, the row, and its length.
        self._lasting: set[Hashable] = set()

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        given = {name: value for name, value in _UNUSED.items() if name in self._names}
        given |= {k: v for k, v in (dict(zip(self._names, arguments, strict=False)) | named).items() if v is not None}
        tensors = {name: value for name, value in given.items() if isinstance(value, torch.Tensor)}
        ids = tensors.get("input_ids")
        if ids is None or ids.shape[:-1] != (1,) or any(tensor.shape != ids.shape for tensor in tensors.values()):
            return self._forward(**given)  # Pictures are joined in a way of each model's own.
        # Padding on the right changes nothing if a mask covers it.
        settings = repr({name: None if name in tensors else value for name, value in given.items()})
        batch = (settings, None if "attention_mask" in tensors else ids.shape)
        question = (settings, *(tuple(tensor[0].tolist()) for tensor in tensors.values()))
        if question not in self._answers:
            self._asked[batch][question] = given
            raise _Waiting
        return _row(*self._answers[question])

    def answer(self) -> None:
        for asked in self._asked.values():
            rows = list(asked.values())
            lengths = [row["input_ids"].shape[1] for row in rows]
            joined = {
                name: torch.cat([F.pad(row[name], (0, max(lengths) - row[name].shape[1])) for row in rows])
                for name, value in rows[0].items()
                if isinstance(value, torch.Tensor)
            }
            output = self._forward(**rows[0] | joined)
            self._answers |= {question: (output, row, lengths[row]) for row, question in enumerate(asked)}
        self._asked.clear()

    def keep_answers(self) -> None:
        self._lasting |= self._answers.keys()

    def forget(self) -> None:
        self._asked.clear()
        self._answers = {question: self._answers[question] for question in self._lasting}


def together(calls: Sequence[Callable[[], T]], models: Collection[Batched], *, keep: bool = False) -> list[T]:
    """With `keep` the answers last, so that a negative branch is computed once and not for each batch."""
    results: dict[int, T] = {}
    try:
        while waiting := [at for at in range(len(calls)) if at not in results]:
            for at in waiting:
                try:
                    results[at] = calls[at]()
                except _Waiting:
                    continue
            for model in models:
                model.answer()
        for model in models if keep else ():
            model.keep_answers()
    finally:
        for model in models:
            model.forget()
    return [results[at] for at in range(len(calls))]


def _row(output: Any, row: int, length: int) -> Any:
    """A copy, because a pipeline may change it in place."""
    if isinstance(output, torch.Tensor):
        return (output[row : row + 1, :length] if output.ndim > 2 else output[row : row + 1]).clone()
    if isinstance(output, dict):
        return type(output)(**{name: _row(value, row, length) for name, value in output.items()})
    return tuple(_row(value, row, length) for value in output) if isinstance(output, tuple) else output
