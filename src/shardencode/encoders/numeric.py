"""Encoders without a model, for rows of numbers."""

from typing import Any, ClassVar

import numpy as np

from shardencode.encoders.base import Encoder
from shardencode.errors import BadSample, UsageError
from shardencode.fields import passed_through
from shardencode.options import option
from shardencode.sample import Sample


class _NumericEncoder(Encoder):
    outputs: ClassVar = ("values",)
    _needs_gpu: ClassVar = False

    def encode(self, batch: Any) -> Any:
        return batch

    def _image_side(self) -> int:
        return 0


class ScaleEncoder(_NumericEncoder):
    field: str = "values"
    divide_by: float = 255.0

    def check(self, where: str) -> None:
        if not self.divide_by:
            raise UsageError(f"{where}.divide_by must not be 0.")

    def prepare(self, sample: Sample) -> np.ndarray:
        return np.asarray(passed_through(sample, self.field, "float64") / self.divide_by)


class OneHotEncoder(_NumericEncoder):
    field: str = "label"
    classes: int = option(default=10, minimum=1)

    def check(self, where: str) -> None:
        self._where = where

    def prepare(self, sample: Sample) -> np.ndarray:
        label = passed_through(sample, self.field, "int64")
        if label.ndim or not 0 <= label < self.classes:
            raise BadSample(f"label out of range: {label}, with {self._where}.classes = {self.classes}")
        row = np.zeros(self.classes)
        row[label] = 1
        return row
