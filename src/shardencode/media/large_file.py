"""A field that stays where it is stored."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import BinaryIO

from shardencode.errors import BadSample
from shardencode.options import RunOptions
from shardencode.reasons import over_limit


class LargeFile(ABC):
    """It stands in a record for a file's bytes. Only its address goes to a worker, which reads the parts it needs."""

    size: int  # In bytes.

    @abstractmethod
    def open(self) -> BinaryIO:
        """It can seek. Reading raises ShardFailed if the file has changed."""

    @abstractmethod
    def blocks(self) -> Iterator[bytes]: ...

    @abstractmethod
    def checksum(self, seed: int) -> int:
        """The one that its bytes would have."""

    def whole(self, run: RunOptions) -> bytes:
        if self.size > run.max_sample_mb << 20:
            raise BadSample(over_limit("max_sample_mb", f"sample too large: its {self.size:,} bytes are over"))
        return b"".join(self.blocks())
