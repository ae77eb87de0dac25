"""What each rank last said about itself."""

import os
import socket
import time
from collections.abc import Iterable

from shardencode.ledger.records import Heartbeat
from shardencode.ledger.state import Ledger, State

INTERVAL = 30.0
MOST_READ = 256
_SILENT_AFTER = 4 * INTERVAL


def write_heartbeat(ledger: Ledger, attempt: str, rank: int, state: State) -> None:
    about = {"attempt": attempt, "rank": rank, "host": socket.gethostname(), "pid": os.getpid(), "time": time.time()}
    ledger.write(_path(attempt, rank), {**about, **state})


def read_heartbeats(ledger: Ledger) -> list[Heartbeat]:
    """The ranks of the latest attempt, and any other that is at work. One that stopped reporting is "silent"."""
    entries = ledger.entries("ranks")
    newest = sorted(entries, key=lambda name: -entries[name].modified)[:MOST_READ]
    beats = ledger.read_all([f"ranks/{name}" for name in newest], Heartbeat)
    for beat in beats:
        if beat["state"] == "running" and (time.time() - beat["time"] > _SILENT_AFTER or _has_died(beat)):
            beat["state"] = "silent"
    latest = max(beats, key=lambda beat: beat["started"])["attempt"] if beats else None
    current = [beat for beat in beats if beat["attempt"] == latest or beat["state"] == "running"]
    return sorted(current, key=lambda beat: (beat["attempt"], beat["rank"]))


def heartbeats_of(ledger: Ledger, attempt: str, ranks: Iterable[int]) -> dict[int, Heartbeat]:
    return {beat["rank"]: beat for beat in ledger.read_all([_path(attempt, rank) for rank in ranks], Heartbeat)}


def at_work(ledger: Ledger) -> list[Heartbeat]:
    """The ranks that may be alive, by the storage's clock alone, since those of machines differ. It writes a probe."""
    entries = ledger.entries("ranks")
    now = ledger.now() if entries else 0.0
    recent = [f"ranks/{name}" for name, entry in entries.items() if now - entry.modified <= _SILENT_AFTER]
    return [beat for beat in ledger.read_all(recent, Heartbeat) if beat["state"] == "running" and not _has_died(beat)]


def _path(attempt: str, rank: int) -> str:
    return f"ranks/{attempt}.{rank}"


def _has_died(beat: Heartbeat) -> bool:
    if beat["host"] != socket.gethostname():
        return False
    try:
        os.kill(beat["pid"], 0)
    except ProcessLookupError:
        return True
    except PermissionError:
        pass
    return False
