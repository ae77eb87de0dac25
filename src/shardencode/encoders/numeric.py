"""Encoders without a model, for rows of numbers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from shardencode.encoders.contract import EncoderSettings, Facts, LoadedEncoder
from shardencode.errors import BadSample, UsageError
from shardencode.media.reads import Read, reads_of_reference
from shardencode.options import option
from shardencode.sample import Sample, passed_through


class _NumericSettings(EncoderSettings):
    """All the work is in `values`, which runs in the workers."""

    field: str  # Of the input.

    outputs: ClassVar = ("values",)
    needs_gpu: ClassVar = False

    def values(self, sample: Sample) -> np.ndarray:
        raise NotImplementedError

    def reads(self) -> tuple[Read, ...]:
        return reads_of_reference(self.field)

    def load(self, facts: Facts, device: Any) -> LoadedEncoder:
        return _WithoutModel(self.values)


@dataclass(frozen=True)
class _WithoutModel(LoadedEncoder):
    """Stores what was prepared."""

    values: Callable[[Sample], np.ndarray]  # Of one sample.

    def prepare(self, sample: Sample) -> np.ndarray:
        return self.values(sample)

    def encode(self, batch: Any) -> Any:
        return batch


class ScaleSettings(_NumericSettings):
    """`type = "scale"`: numbers, divided by a constant."""

    field: str = "values"  # Of the input.
    divide_by: float = 255.0  # Not 0.

    def check(self) -> None:
        if not self.divide_by:
            raise UsageError(f"{self.where}.divide_by must not be 0.")

    def values(self, sample: Sample) -> np.ndarray:
        return np.asarray(passed_through(sample, self.field, "float64") / self.divide_by)


class OneHotSettings(_NumericSettings):
    """`type = "one_hot"`: a label, as a row with one 1."""

    field: str = "label"  # Of the input.
    classes: int = option(default=10, minimum=1)  # The length of the row.

    def values(self, sample: Sample) -> np.ndarray:
        label = passed_through(sample, self.field, "int64")
        if label.ndim or not 0 <= label < self.classes:
            raise BadSample(f"label out of range: {label}, with {self.where}.classes = {self.classes}")
        row = np.zeros(self.classes)
        row[label] = 1
        return row
