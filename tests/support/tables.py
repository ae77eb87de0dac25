"""Tables to join, written by pandas."""

from pathlib import Path

import pandas as pd


def write_table(path, numbers, key=lambda number: f"{number:06d}", **more):
    """The caption's length says which sample a row is for."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    frame = pd.DataFrame([{"key": key(n), "better": "x" * (n + 1), "score": n / 2} for n in numbers])
    if path.suffix == ".parquet":
        frame.to_parquet(path)
    elif path.suffix == ".jsonl":
        frame.to_json(path, orient="records", lines=True)
    else:
        frame.to_csv(path, index=False, **more)
    return path
