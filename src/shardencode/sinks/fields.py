"""What a sink stores for each sample."""

import re
from dataclasses import asdict, dataclass, field
from typing import Any

SAFE_NAME = re.compile(r"[^\W_][\w.+@=-]*")


@dataclass(frozen=True, kw_only=True)
class Field:
    """One thing that is stored for each sample."""

    name: str  # In the output.
    value: str  # "ENCODER.OUTPUT", "ENCODER.model", "input.FIELD" or "job.created"
    dtype: str | None = None  # Makes an input field an array.
    default: Any = None  # For a sample that lacks the input field.
    add: dict[str, str] = field(default_factory=dict)  # Keys added to a JSON object, and their values.
    format: str | None = None  # "safetensors", for an array that a sink stores as such a file.

    def to_json(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value or key != "format"}

    @property
    def references(self) -> list[str]:
        return [self.value, *self.add.values()]

    @property
    def is_array(self) -> bool:
        return self.dtype is not None or is_output(self.value)


def is_output(reference: str) -> bool:
    owner, _, name = reference.partition(".")
    return owner not in ("input", "job") and name != "model"
