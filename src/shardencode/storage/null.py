"""A store that keeps nothing. A dry run writes to it, and so takes the same way through the code as a real run."""

from collections.abc import Iterator

from shardencode.storage.base import Entry, InputChanged, Store
from shardencode.storage.pending import Parts, Staged


class NullStore(Store):
    """Every write succeeds, and no file is ever there."""

    remote = False

    def list(self, folder: str = "", *, recursive: bool = True) -> Iterator[Entry]:
        return iter(())

    def stat(self, name: str) -> None:
        return None

    def read(self, name: str) -> None:
        return None

    def read_range(self, entry: Entry, start: int, end: int) -> bytes:
        raise InputChanged(entry.name)

    def delete(self, name: str) -> None:
        pass

    def publish(self, staged: Staged) -> bool:
        return True

    def _parts(self, name: str) -> Parts:
        return _Discarded()

    def _create_exclusively(self, name: str, data: bytes, durable: bool) -> bool:
        return True


class _Discarded:
    """The parts of a file that is not kept."""

    def put(self, index: int, offset: int, data: memoryview) -> None:
        pass

    commit = put

    def stage(self, index: int, offset: int, data: memoryview) -> list[str]:
        return [""]

    def abort(self) -> None:
        pass
