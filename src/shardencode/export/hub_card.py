"""An export's part in the card of a Hub dataset, which is huggingface_hub's `DatasetCard`."""

import json
import re
from typing import Any

from shardencode.export.hub_paths import glob_of, split_globs, split_of
from shardencode.output import Chain
from shardencode.secrecy import shown


def listed_splits(card: Any) -> dict[str, Any]:
    """The paths of the default config's splits. A bare path or list of paths is `train`."""
    default: dict[str, Any] = next((c for c in card.data.get("configs") or [] if c.get("config_name") == "default"), {})
    listed = default.get("data_files") or []
    if all(isinstance(entry, dict) for entry in listed):
        return {entry["split"]: entry["path"] for entry in listed}
    return {"train": listed}


def set_splits(card: Any, paths: list[str]) -> None:
    found = {split: glob_of(path) for path in sorted(paths) if (split := split_of(path))}
    if found:
        theirs = {s: path for s, path in listed_splits(card).items() if s not in found or path not in split_globs(s)}
        files = [{"split": split, "path": path} for split, path in (found | theirs).items()]
        others = [config for config in card.data.get("configs") or [] if config.get("config_name") != "default"]
        card.data["configs"] = [{"config_name": "default", "data_files": files}, *others]
        card.data.pop("dataset_info")  # Its list of splits would no longer match.


def marker(splits: list[str]) -> str:
    return f"<!-- shardencode: {' '.join(splits)} -->"


def set_section(card: Any, splits: list[str], text: str) -> None:
    """The card keeps its own text, and the sections of other exports."""
    start, end = marker(splits), "<!-- end -->"
    before, _, rest = card.text.partition(start)
    old, has_end, after = rest.partition(end)
    if not has_end or "<!-- shardencode:" in old:  # Its end was edited away, so nothing is known to be ours.
        after = rest
    section = f"{start}\n## {', '.join(splits) or 'Data'}\n\n{text}\n{end}"
    card.text = f"{before.rstrip()}\n\n{section}{after}"


def marked_splits(card: Any) -> set[str]:
    """Those that earlier exports wrote."""
    return {split for names in re.findall(marker(["(.*?)"]), card.text) for split in names.split()}


def recipe_text(chain: Chain) -> str:
    lines: list[str] = []
    for output in chain.outputs:
        lines += [f"{'Extended' if lines else 'Encoded by shardencode'} with this recipe.", ""]
        lines += [
            f"- `{key}`: {pin['name']}, revision {pin['revision']}" if pin["revision"] else f"- `{key}`: a local copy"
            for key, pin in output.manifest["models"].items()
        ]
        lines += ["", "```json", json.dumps(shown(output.manifest["recipe"]), indent=1), "```", ""]
    return "\n".join(lines).rstrip()
