"""Push an output to a dataset on the Hugging Face Hub. Files that are there already are not sent again."""

import json
import logging
import os
import re
import tempfile
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import ExitStack
from typing import Any

from shardencode.errors import Error, UsageError, hub_status
from shardencode.export.hub_paths import glob_of, moved, split_globs, split_of, within_limit
from shardencode.media.images import EXTENSIONS
from shardencode.output import Output
from shardencode.planning.survey import Survey
from shardencode.sinks.checked import check_whole, damaged
from shardencode.sinks.parquet import ParquetSink
from shardencode.sinks.tars import TarSink
from shardencode.sources.files import extension
from shardencode.storage import StoredFile, in_parallel
from shardencode.storage.base import STATE_FOLDER
from shardencode.wording import some

log = logging.getLogger(__name__)

PREFIX = "hf://datasets/"
_TABLES = ("csv", "tsv", "json", "jsonl", "parquet", "arrow", "tar", "zip", "gz", "zst")
_SPLIT_WORD = re.compile(r"(?<![a-z])(data|train(ing)?|test(ing)?|eval|dev|val(id(ation)?)?)(?![a-z])")
_FILES_A_COMMIT = 50
_BYTES_A_COMMIT = 8 << 30


def export_to_hub(survey: Survey, destination: str) -> list[str]:
    """The names of the splits."""
    import huggingface_hub as hub

    repository = destination.removeprefix(PREFIX).rstrip("/")
    if not re.fullmatch(r"[\w.-]+/[\w.-]+", repository):
        raise UsageError(f"{destination} is not the name of a Hub dataset. Write {PREFIX}OWNER/NAME.")
    if extended := survey.output.manifest.get("extends"):
        raise UsageError(
            f"{survey.output.root} extends {extended['path']}, and a Hub dataset cannot hold the two as one.\n"
            "Export it to a folder, or copy both outputs."
        )
    files = _files(survey)
    splits = sorted({split for path in files if (split := split_of(path))})
    api = hub.HfApi()
    try:
        api.create_repo(repository, repo_type="dataset", private=True, exist_ok=True)
        tree = api.list_repo_tree(repository, repo_type="dataset", recursive=True)
        there = {item.path: item.lfs and item.lfs.sha256 for item in tree if isinstance(item, hub.RepoFile)}
        files = dict(zip(within_limit(files, there), files.values(), strict=True))
        card = _card_of(api, repository) if "README.md" in there else hub.DatasetCard("---\ntags: [shardencode]\n---\n")
        _refuse_foreign(destination, card, splits, files, there)
        _refuse_mixing(destination, card, splits, files, there)
        unsent = {path: file for path, file in files.items() if there.get(path) != file["sha256"]}
        if unsent:  # The claim comes first, so that a second try knows its own files, and readers are warned.
            _set_section(card, splits, "The upload is not finished.")
            _commit(api, repository, [hub.CommitOperationAdd("README.md", card.content.encode())], "Start an export")
        for batch in _batches(unsent):
            with ExitStack() as stack:
                adds = [
                    hub.CommitOperationAdd(path, _local(survey.output, file, stack)) for path, file in batch.items()
                ]
                for add, file in zip(adds, batch.values(), strict=True):
                    if "head" in file:  # Its checksum takes the bytes in another order than the Hub's does.
                        check_whole(survey.output.sink.store, file)
                    elif add.upload_info.sha256.hex() != file["sha256"]:
                        raise damaged(survey.output.sink.store, file["name"])
                _commit(api, repository, adds, f"Add {len(adds)} files")
            log.info("uploaded %s", next(reversed(batch)))
        outdated = [path for path in there if path not in files and split_of(path) in splits]
        outdated = sorted({*outdated, *moved(there, files)})
        card = _card_of(api, repository)  # It may have been edited during the upload.
        _set_splits(card, [*files, *there.keys() - set(outdated)])
        _set_section(card, splits, _recipe_text(survey.output))
        final = hub.CommitOperationAdd("README.md", card.content.encode())
        _commit(api, repository, [final, *map(hub.CommitOperationDelete, outdated)], "Describe the splits and recipe")
    except Error:
        raise
    except Exception as error:  # The Hub client raises its own classes and those of its HTTP library.
        status = hub_status(error)
        cause = f"the Hub answered {status}" if status else type(error).__name__
        way_out = "Set HF_TOKEN to a token that may write there" if status in (401, 403) else "Export again to resume"
        raise Error(
            f"the upload to {destination} stopped: {cause}.\n{way_out}; nothing needs encoding again."
        ) from None
    return splits


def _card_of(api: Any, repository: str) -> Any:
    from huggingface_hub import DatasetCard

    return DatasetCard.load(api.hf_hub_download(repository, "README.md", repo_type="dataset"))


def _commit(api: Any, repository: str, operations: list[Any], message: str) -> None:
    api.create_commit(repository, operations, repo_type="dataset", commit_message=message)


def _files(survey: Survey) -> dict[str, StoredFile]:
    """By their paths in the repository."""
    output, sink = survey.output, survey.output.sink
    by_split: dict[str, list[StoredFile]] = defaultdict(list)
    done = [(shard, name) for shard, name in survey.done if name.written]
    for (shard, _), receipt in zip(done, in_parallel(output.receipt, (name for _, name in done)), strict=True):
        for file in (file for file in receipt["files"] if not file["name"].startswith(f"{STATE_FOLDER}/")):
            short = ""
            if isinstance(sink, ParquetSink) and (encoder := file["name"].partition("/")[0]) in sink.groups:
                model = output.manifest["encoders"][encoder]["model"]
                short = (sink.short_names or {}).get(model, encoder) + "_"
            by_split[re.sub(r"\W", "_", short + shard.split)].append(file)
    if not isinstance(sink, ParquetSink | TarSink):
        return {f"data/{file['name']}": file for files in by_split.values() for file in files}
    return {
        f"data/{split}-{at:05d}-of-{len(files):05d}{os.path.splitext(file['name'])[1]}": file
        for split, files in by_split.items()
        for at, file in enumerate(files)
    }


def _batches(files: dict[str, StoredFile]) -> Iterator[dict[str, StoredFile]]:
    batch: dict[str, StoredFile] = {}
    for path, file in files.items():
        batch[path] = file
        if len(batch) == _FILES_A_COMMIT or sum(item["size"] for item in batch.values()) > _BYTES_A_COMMIT:
            yield batch
            batch = {}
    if batch:
        yield batch


def _local(output: Output, file: StoredFile, stack: ExitStack) -> str:
    store, entry = output.sink.store, output.sink.entry(file["name"], {file["name"]: file["size"]})
    if not store.remote:
        return store.url(entry.name)
    copy = stack.enter_context(tempfile.NamedTemporaryFile())  # noqa: SIM115
    copy.writelines(store.blocks(entry))
    copy.flush()
    return copy.name


def _refuse_foreign(
    destination: str, card: Any, splits: list[str], files: Collection[str], there: Collection[str]
) -> None:
    """Only a split that the card marks as an earlier export's may be replaced."""
    claimed = {split for names in re.findall(_marker(["(.*?)"]), card.text) for split in names.split()}
    new = [split for split in splits if split not in claimed]
    taken = [
        path for path in there if path.startswith(tuple(f"data/{split}-" for split in new)) or split_of(path) in new
    ]
    taken += [f"the split {split}" for split in new if split in _listed_splits(card)]
    if not splits and _marker(splits) not in card.text:
        taken += [*(path for path in files if path in there), *moved(there, files)]
    if taken:
        raise UsageError(
            f"this export would replace {some(taken, 2)} in {destination}, which shardencode did not write.\n"
            "Export to another dataset, or remove those first."
        )


def _refuse_mixing(
    destination: str, card: Any, splits: list[str], files: Collection[str], there: Collection[str]
) -> None:
    """Files that stay must neither pass for part of this export, nor drop out of the dataset."""
    replaced = {*files, *moved(there, files)}
    others = [path for path in there if path not in replaced and not split_of(path)]
    if not splits and (left := [path for path in others if path.startswith("data/")]):
        raise UsageError(
            f"{destination} has {some(left, 2)}, which this output has not, and would be mixed with it.\n"
            "Export to another dataset, or remove those first."
        )
    if splits and not card.data.get("configs") and (hidden := list(filter(_is_data, others))):
        raise UsageError(
            f"this export would hide {some(hidden, 2)} in {destination}, because its card lists no splits.\n"
            "List them under `configs` in its README.md, remove them, or export to another dataset."
        )


def _is_data(path: str) -> bool:
    """Pictures and plain text count only where their path names a split, since a card has those too."""
    kind = extension(path)
    return kind in _TABLES or (kind in (*EXTENSIONS, "txt", "npy") and bool(_SPLIT_WORD.search(path.lower())))


def _listed_splits(card: Any) -> dict[str, Any]:
    """The paths of the default config's splits. A bare path or list of paths is `train`."""
    default: dict[str, Any] = next((c for c in card.data.get("configs") or [] if c.get("config_name") == "default"), {})
    listed = default.get("data_files") or []
    if all(isinstance(entry, dict) for entry in listed):
        return {entry["split"]: entry["path"] for entry in listed}
    return {"train": listed}


def _set_splits(card: Any, paths: list[str]) -> None:
    found = {split: glob_of(path) for path in sorted(paths) if (split := split_of(path))}
    if found:
        theirs = {s: path for s, path in _listed_splits(card).items() if s not in found or path not in split_globs(s)}
        files = [{"split": split, "path": path} for split, path in (found | theirs).items()]
        others = [config for config in card.data.get("configs") or [] if config.get("config_name") != "default"]
        card.data["configs"] = [{"config_name": "default", "data_files": files}, *others]
        card.data.pop("dataset_info")  # Its list of splits would no longer match.


def _marker(splits: list[str]) -> str:
    return f"<!-- shardencode: {' '.join(splits)} -->"


def _set_section(card: Any, splits: list[str], text: str) -> None:
    """The card keeps its own text, and the sections of other exports."""
    start, end = _marker(splits), "<!-- end -->"
    before, _, rest = card.text.partition(start)
    old, has_end, after = rest.partition(end)
    if not has_end or "<!-- shardencode:" in old:  # Its end was edited away, so nothing is known to be ours.
        after = rest
    section = f"{start}\n## {', '.join(splits) or 'Data'}\n\n{text}\n{end}"
    card.text = f"{before.rstrip()}\n\n{section}{after}"


def _recipe_text(output: Output) -> str:
    models = [
        f"- `{key}`: {pin['name']}, revision {pin['revision']}" if pin["revision"] else f"- `{key}`: a local copy"
        for key, pin in output.manifest["models"].items()
    ]
    recipe = json.dumps({key: value for key, value in output.manifest["recipe"].items() if value is not None}, indent=1)
    return "\n".join(["Encoded by shardencode with this recipe.", "", *models, "", "```json", recipe, "```"])
