"""Push an output to a dataset on the Hugging Face Hub. Files that are there already are not sent again."""

import re
from collections.abc import Collection
from typing import Any

from shardencode.errors import Error, UsageError, hub_status
from shardencode.export.hub_card import listed_splits, marked_splits, marker, recipe_text, set_section, set_splits
from shardencode.export.hub_files import uploads_of
from shardencode.export.hub_paths import moved, split_of, within_limit
from shardencode.media.images import EXTENSIONS
from shardencode.output import Chain
from shardencode.sources.files import extension
from shardencode.wording import some

PREFIX = "hf://datasets/"
_TABLES = ("csv", "tsv", "json", "jsonl", "parquet", "arrow", "tar", "zip", "gz", "zst")
_SPLIT_WORD = re.compile(r"(?<![a-z])(data|train(ing)?|test(ing)?|eval|dev|val(id(ation)?)?)(?![a-z])")


def export_to_hub(chain: Chain, destination: str) -> list[str]:
    """The names of the splits."""
    from huggingface_hub import DatasetCard

    from shardencode.export.hub_commits import Repository

    name = destination.removeprefix(PREFIX).rstrip("/")
    if not re.fullmatch(r"[\w.-]+/[\w.-]+", name):
        raise UsageError(f"{destination} is not the name of a Hub dataset. Write {PREFIX}OWNER/NAME.")
    files = uploads_of(chain)
    splits = sorted({split for path in files if (split := split_of(path))})
    try:
        repository = Repository(name)
        there = repository.files()
        files = dict(zip(within_limit(files, there), files.values(), strict=True))
        card = repository.card() if "README.md" in there else DatasetCard("---\ntags: [shardencode]\n---\n")
        _refuse_foreign(destination, card, splits, files, there)
        _refuse_mixing(destination, card, splits, files, there)
        unsent = {path: file for path, file in files.items() if not file.sha256 or there.get(path) != file.sha256}
        if unsent:  # The claim comes first, so that a second try knows its own files, and readers are warned.
            set_section(card, splits, "The upload is not finished.")
            repository.set_card(card, "Start an export", [])
            repository.add(unsent)
        outdated = {path for path in there if path not in files and split_of(path) in splits} | moved(there, files)
        card = repository.card()  # It may have been edited during the upload.
        set_splits(card, [*files, *there.keys() - outdated])
        set_section(card, splits, recipe_text(chain))
        repository.set_card(card, "Describe the splits and recipe", sorted(outdated))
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


def _refuse_foreign(
    destination: str, card: Any, splits: list[str], files: Collection[str], there: Collection[str]
) -> None:
    """Only a split that the card marks as an earlier export's may be replaced."""
    claimed = marked_splits(card)
    new = [split for split in splits if split not in claimed]
    taken = [
        path for path in there if path.startswith(tuple(f"data/{split}-" for split in new)) or split_of(path) in new
    ]
    taken += [f"the split {split}" for split in new if split in listed_splits(card)]
    if not splits and marker(splits) not in card.text:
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
