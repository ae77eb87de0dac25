"""The part of a recipe that only a rank can know, such as what `precision = "auto"` comes to on its device."""

import uuid
from collections.abc import Mapping
from typing import Any

from shardencode.ledger.heartbeats import at_work
from shardencode.ledger.records import Decision, Manifest
from shardencode.ledger.state import EMPTY_PROMPT, Ledger, decision_path
from shardencode.planning.recipe import is_decided_by_rank, other_recipe


def decide(ledger: Ledger, manifest: Manifest, topic: str, ours: Mapping[str, Any]) -> None:
    """Raise unless the output has these values. Of ranks that start at once, one exclusive write decides."""

    def check(theirs: Mapping[str, Any]) -> None:
        if differing := [key for key in ours if theirs.get(key, "auto") not in ("auto", ours[key])]:
            raise other_recipe(ledger.store.root, differing, theirs, ours)

    check(manifest["recipe"])
    if ours.items() <= manifest["recipe"].items():
        return
    # The first look is for stores that ignore the condition. The token keeps all but one of a race from the manifest.
    is_late = ledger.exists(path := decision_path(topic))
    has_won = not is_late and ledger.write_new(path, {"recipe": dict(ours), "token": uuid.uuid4().hex})
    check(decided := (ledger.read(path, Decision) or Decision(recipe={}))["recipe"])
    if (has_won or is_late) and (now := ledger.manifest()) and not decided.items() <= now["recipe"].items():
        ledger.write("manifest", now | {"recipe": now["recipe"] | decided})


def without_idle_decisions(ledger: Ledger, stored: Manifest, ours: Manifest) -> Manifest:
    """A try that stored no sample, such as one on a CPU that was cut short, must not bind the next."""
    if not (topics := ledger.decisions()) or at_work(ledger) or ledger.receipts().has_any_sample():
        return stored
    recipe = {key: value for key, value in stored["recipe"].items() if not is_decided_by_rank(key)}
    recipe |= {key: value for key, value in ours["recipe"].items() if is_decided_by_rank(key)}
    ledger.store.delete(EMPTY_PROMPT)
    ledger.write("manifest", manifest := stored | {"recipe": recipe})
    for topic in topics:
        ledger.delete(decision_path(topic))
    return manifest
