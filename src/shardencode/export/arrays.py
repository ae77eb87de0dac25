"""Join an output into one memory-mappable `.npy` for each field, and `index.json` from key to row."""

import array
import json
import os
import shutil
from collections import Counter, defaultdict
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from shardencode.errors import Error, UsageError
from shardencode.ledger.state import FORMAT
from shardencode.output import Chain, Finished, forms_of, stored
from shardencode.shard import digest
from shardencode.sinks.base import Forms, common_shape, is_trimmed, row_bytes
from shardencode.sinks.checked import checked_blocks
from shardencode.sinks.columns import field_stem
from shardencode.sinks.index import read_index
from shardencode.sinks.members import escape, json_text, npy_header
from shardencode.sinks.npy import HEADER_SIZE, NpySink
from shardencode.sinks.packing import read_bytes
from shardencode.storage import in_parallel
from shardencode.storage.local import explained, sync_folder
from shardencode.wording import size_text

_STATE = ".shardencode-export.json"
_INDEX = "index.json"
_KEYS = "keys"
_CHECKPOINT_BYTES = 64 << 20


def export_arrays(chain: Chain, folder: Path) -> list[Path]:
    """Of several splits, each gets a subfolder."""
    chain.require_samples()
    by_split = defaultdict(list)
    for finished in chain.finished(allow_unfinished=True):
        by_split[finished.shard.split].append(finished)
    with explained("write to", str(folder)):
        if len(by_split) == 1:
            return _Export(chain, next(iter(by_split.values())), folder).run()
        exports = (_Export(chain, done, folder / escape(split, dots=True)) for split, done in by_split.items())
        paths = [path for export in exports for path in export.run()]
        if (state := _state_in(folder)).get("manifest") == chain.newest.manifest["created"]:  # It would pass for all.
            for name in (_INDEX, *state["offsets"].keys() - {_KEYS}, _STATE):
                (folder / name).unlink(missing_ok=True)
        return paths


def _state_in(folder: Path) -> dict[str, Any]:
    return dict(json.loads((folder / _STATE).read_bytes())) if (folder / _STATE).exists() else {}


class _Export:
    """Files grow under hidden names. The state file says how much of them is safely on the disk."""

    def __init__(self, chain: Chain, done: list[Finished], folder: Path) -> None:
        self._chain, self._output, self._done, self._folder = chain, chain.newest, done, folder
        self._rows = sum(finished.count for finished in self._done)
        self._forms: Forms = {}
        self._field_bytes = Counter[str]()
        for parts in in_parallel(chain.parts, done):
            for name, form in forms_of(parts).items():
                if "shape" in self._forms.setdefault(name, form):  # An own encoder's may differ from shard to shard.
                    self._forms[name] = form | {"shape": common_shape([self._forms[name]["shape"], form["shape"]])}
            self._field_bytes.update(
                {n: size for part in parts for n, size in part.receipt.get("field_bytes", {}).items()}
            )
        fields = chain.definitions.values()
        self._names = {f.name: f"{field_stem(f.name)}.{'npy' if f.is_array else 'jsonl'}" for f in fields}
        self._arrays = {f.name: self._forms[f.name] for f in fields if f.is_array}
        if bfloat16 := [name for name, form in self._arrays.items() if form["dtype"] == "bfloat16"]:
            raise UsageError(
                f"{bfloat16[0]} of {self._output.root} is bfloat16, which an .npy file cannot hold.\n"
                "Read it with shardencode.Dataset, or encode it as float16."
            )
        # Arrays that differ in shape are stored end to end, and a second file says where each sample's starts.
        varying = [name for name, form in self._arrays.items() if -1 in form["shape"]]
        self._offset_names = {name: f"{field_stem(name)}.offsets.npy" for name in varying}
        # Unless they differ only in their number of rows, they are flattened, and a third file has their shapes.
        self._shape_names = {n: f"{field_stem(n)}.shapes.npy" for n in varying if not is_trimmed(self._arrays[n])}
        self._arrays |= {name: self._arrays[name] | {"shape": [-1]} for name in self._shape_names}
        self._file_names = [*self._names.values(), *self._offset_names.values(), *self._shape_names.values()]
        if len(set(self._file_names)) < len(self._file_names):
            raise UsageError(f"two fields of {self._output.root} would share a file. Use shardencode.Dataset.")
        about = [self._output.manifest["created"], self._output.manifest["index_prefix"]]
        receipts = [f"{name.path} {name.modified}" for finished in self._done for name in finished.receipts]
        self._identity = digest(about + receipts, 16)

    def run(self) -> list[Path]:
        finals = [self._folder / name for name in (*self._file_names, _INDEX)]
        state = self._starting_state(finals)
        if state["shards"] < len(self._done):
            self._check_space(sum(state["offsets"].values()))
            self._copy(state)
        if self._partial(_KEYS).exists():
            self._write_index()
            for path in finals:  # The index comes last, so that it means "whole".
                if self._partial(path.name).exists():
                    self._partial(path.name).replace(path)
            sync_folder(str(self._folder))
            self._partial(_KEYS).unlink()
        return finals

    def _starting_state(self, finals: list[Path]) -> dict[str, Any]:
        self._folder.mkdir(parents=True, exist_ok=True)
        state = _state_in(self._folder)
        if state.get("manifest") != self._output.manifest["created"] and (found := [p for p in finals if p.exists()]):
            raise UsageError(f"{found[0]} exists, and is no export of {self._output.root}. Use another folder.")
        if state.get("identity") == self._identity and self._is_still_there(state["offsets"]):
            return dict(state)
        self._check_space(sum(path.stat().st_size for path in finals if path.exists()))
        for path in reversed(finals):
            path.unlink(missing_ok=True)
        return self._save(0, dict.fromkeys((*self._file_names, _KEYS), 0))

    def _is_still_there(self, offsets: dict[str, int]) -> bool:
        """Whether each file holds what the state counts, under its hidden name or its final one."""
        has_index = (self._folder / _INDEX).exists()  # Then the list of keys has served, and is gone.
        return all(
            any(path.exists() and path.stat().st_size >= size for path in (self._partial(name), self._folder / name))
            for name, size in offsets.items()
            if not (name == _KEYS and has_index)
        )

    def _check_space(self, there: int) -> None:
        fixed = sum(row_bytes(form) for name, form in self._arrays.items() if name not in self._offset_names)
        size = self._rows * fixed + int(
            sum(read_bytes(self._forms[n], self._field_bytes[n]) for n in self._offset_names)
        )
        needed, free = size - there, shutil.disk_usage(self._folder).free
        if needed > free:
            raise Error(
                f"the export needs {size_text(needed)}, and {self._folder} has {size_text(free)} free. Make room."
            )

    def _copy(self, state: dict[str, Any]) -> None:
        with ExitStack() as stack:
            files: dict[str, BinaryIO] = {}
            for file_name, offset in state["offsets"].items():
                files[file_name] = stack.enter_context(self._partial(file_name).open("r+b" if offset else "wb"))
                files[file_name].truncate(files[file_name].seek(offset))
            syncing = stack.enter_context(ThreadPoolExecutor(1))
            if not state["shards"]:
                self._write_headers(files)
            checkpoint: Future[None] | None = None
            saved = sum(state["offsets"].values())
            for count, finished in enumerate(self._done[state["shards"] :], state["shards"] + 1):
                for key in self._append(finished, files):
                    files[_KEYS].write(json.dumps([finished.shard.name, key]).encode() + b"\n")
                if count == len(self._done):
                    self._count_joined_rows(files)
                for file in files.values():
                    file.flush()
                offsets = {name: os.fstat(file.fileno()).st_size for name, file in files.items()}
                is_due = sum(offsets.values()) - saved > _CHECKPOINT_BYTES and (not checkpoint or checkpoint.done())
                if is_due or count == len(self._done):
                    if checkpoint:
                        checkpoint.result()
                    checkpoint, saved = syncing.submit(self._checkpoint, files, count, offsets), sum(offsets.values())
            assert checkpoint
            checkpoint.result()

    def _write_headers(self, files: dict[str, BinaryIO]) -> None:
        for field, name in self._shape_names.items():
            files[name].write(npy_header("<i8", (self._rows, len(self._forms[field]["shape"]))))
        for field, form in self._arrays.items():
            if field in self._offset_names:
                files[self._names[field]].write(bytes(HEADER_SIZE))
                files[self._offset_names[field]].write(npy_header("<i8", (self._rows + 1,)) + bytes(8))
            else:
                files[self._names[field]].write(npy_header(np.dtype(form["dtype"]).str, (self._rows, *form["shape"])))

    def _count_joined_rows(self, files: dict[str, BinaryIO]) -> None:
        for field in self._offset_names:
            file, form = files[self._names[field]], self._arrays[field]
            shape = (_rows_in(file, form), *form["shape"][1:])
            file.seek(0)
            file.write(npy_header(np.dtype(form["dtype"]).str, shape, HEADER_SIZE))

    def _append(self, finished: Finished, files: dict[str, Any]) -> Iterator[str]:
        sink = self._output.sink
        if isinstance(sink, NpySink) and len(self._chain.outputs) == 1:
            shard = stored(finished.shard, self._output.receipt(finished.receipts[0]))
            if all(shard.forms[name] == form for name, form in self._arrays.items()):
                store, index = sink.store, read_index(sink.store, shard.index, self._names)
                for field in self._output.fields:
                    file = shard.files[sink.name(finished.shard, field)]
                    blocks = index.checked_column(store, file, field.name) if index else checked_blocks(store, file)
                    _write_blocks(files[self._names[field.name]], blocks, sink.head_size(field))
                yield from sink.keys(shard)
                return
        for key, row in self._chain.reader(finished, self._names).rows(range(finished.count)):
            for name, value in row.items():
                self._write_value(key, name, value, files)
            yield key

    def _write_value(self, key: str, field: str, value: Any, files: dict[str, BinaryIO]) -> None:
        file, form = files[self._names[field]], self._arrays.get(field)
        if not form:
            file.write(f"{json_text(value)}\n".encode())
            return
        if field in self._shape_names:
            files[self._shape_names[field]].write(np.array(value.shape, "<i8").tobytes())
            value = value.reshape(-1)
        shape = [-1, *value.shape[1:]] if field in self._offset_names else list(value.shape)
        if (shape, value.dtype.name) != (form["shape"], form["dtype"]):
            raise Error(f"{field} of {key} is {value.shape}, unlike earlier rows. Use shardencode.Dataset.")
        file.write(value.tobytes())
        if field in self._offset_names:
            files[self._offset_names[field]].write(_rows_in(file, form).to_bytes(8, "little"))

    def _checkpoint(self, files: dict[str, BinaryIO], shards: int, offsets: dict[str, int]) -> None:
        for file in files.values():
            os.fsync(file.fileno())
        self._save(shards, offsets)

    def _save(self, shards: int, offsets: dict[str, int]) -> dict[str, Any]:
        state = {"format": FORMAT, "manifest": self._output.manifest["created"], "identity": self._identity}
        state |= {"shards": shards, "offsets": offsets}
        with self._partial("state").open("w") as file:
            json.dump(state, file)
            file.flush()
            os.fsync(file.fileno())
        self._partial("state").replace(self._folder / _STATE)
        return state

    def _write_index(self) -> None:
        """Where two shards hold the same key, every key gets its shard's name in front."""
        with self._partial(_KEYS).open() as lines, self._partial(_INDEX).open("w") as index:
            qualify = False
            if not self._output.manifest["unique_keys"]:
                hashes = np.frombuffer(array.array("q", (hash(json.loads(line)[1]) for line in lines)), np.int64)
                qualify = len(np.unique(hashes)) < len(hashes)
                lines.seek(0)
            prefix = self._output.manifest["index_prefix"]
            for row, (shard, key) in enumerate(map(json.loads, lines)):
                name = f"{shard}/{key}" if qualify else prefix + key
                index.write(f"{',' if row else '{'}\n{json.dumps(name)}: {row}")
            index.write("\n}\n")
            index.flush()
            os.fsync(index.fileno())

    def _partial(self, name: str) -> Path:
        return self._folder / f".{name}.partial"


def _write_blocks(file: BinaryIO, blocks: Iterator[bytes], start: int) -> None:
    """Each is written while the next is read and checked."""
    with ThreadPoolExecutor(1) as reading:
        block = next(blocks, None)
        while block is not None:
            following = reading.submit(next, blocks, None)
            file.write(memoryview(block)[start:])
            start = max(start - len(block), 0)
            block = following.result()


def _rows_in(file: BinaryIO, form: dict[str, Any]) -> int:
    return (file.tell() - HEADER_SIZE) // row_bytes(form)
