"""What each rank last said about itself."""

import os
import socket
import time

from shardencode.ledger.state import Ledger, State

INTERVAL = 30.0
MOST_READ = 256
_SILENT_AFTER = 4 * INTERVAL


def write_heartbeat(ledger: Ledger, attempt: str, rank: int, state: State) -> None:
    about = {"attempt": attempt, "rank": rank, "host": socket.gethostname(), "pid": os.getpid(), "time": time.time()}
    ledger.write(f"ranks/{attempt}.{rank}", about | state)


def read_heartbeats(ledger: Ledger) -> list[State]:
    """The ranks of the latest attempt, and any other that is at work. One that stopped reporting is "silent"."""
    entries = ledger.entries("ranks")
    newest = sorted(entries, key=lambda name: -entries[name].modified)[:MOST_READ]
    beats = ledger.read_all([f"ranks/{name}" for name in newest])
    for beat in beats:
        if beat["state"] == "running" and (time.time() - beat["time"] > _SILENT_AFTER or _has_died(beat)):
            beat["state"] = "silent"
    latest = max(beats, key=lambda beat: beat["started"])["attempt"] if beats else None
    current = [beat for beat in beats if beat["attempt"] == latest or beat["state"] == "running"]
    return sorted(current, key=lambda beat: (beat["attempt"], beat["rank"]))


def _has_died(beat: State) -> bool:
    if beat["host"] != socket.gethostname():
        return False
    try:
        os.kill(beat["pid"], 0)
    except ProcessLookupError:
        return True
    except PermissionError:
        pass
    return False
