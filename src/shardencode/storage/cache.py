"""What a node's ranks work out once, and share."""

import os
import tempfile
from pathlib import Path


def node_cache(kind: str) -> Path:
    """A folder on the node's own disk, where locks work, and for this user alone."""
    folder = Path(tempfile.gettempdir(), f"shardencode-{kind}-{os.getuid()}")
    folder.mkdir(0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise PermissionError(f"{folder} is another user's")
    return folder
