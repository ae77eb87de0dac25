"""csv_chunks on rows of 150,528 pixels, beside reading and writing with pandas"""

from pathlib import Path

import numpy as np

from benchmarks.harness import alternate, compare, in_child, judge, peak_memory, run_job, timed

ROWS, WIDTH = 48, 150_528


def write_input(folder: Path, rows: int) -> None:
    values = np.random.default_rng(0).integers(0, 256, (8, WIDTH))
    lines = [f"{label}," + ",".join(map(str, row)) + "\n" for label, row in enumerate(values.tolist())]
    folder.mkdir()
    for name, count in (("train", rows - 8), ("val", 8)):
        with (folder / f"imagenet_{name}.csv").open("w") as file:
            file.writelines(lines[row % 8] for row in range(count))


def pandas_seconds(source: Path, output: Path) -> float:
    import pandas as pd

    def convert() -> None:
        for split in ("train", "val"):
            table = pd.read_csv(source / f"imagenet_{split}.csv", header=None).to_numpy()
            for name, values in (("chunk", table[:, 1:] / 255.0), ("labels", np.eye(10)[table[:, 0]])):
                pd.DataFrame(values).to_csv(output / f"{split}_{name}_001.csv", header=False, index=False)

    output.mkdir(exist_ok=True)
    return timed(convert)


def our_seconds(job: list[object]) -> float:
    return timed(run_job, job)


def run(folder: Path) -> bool:
    jobs = {}
    for rows in (ROWS, 4 * ROWS, 40 * ROWS):
        write_input(folder / str(rows), rows)
        jobs[rows] = ["csv_chunks", "--input", folder / str(rows), "--output", folder / "ours"]
    sides = (
        lambda: ROWS / in_child(our_seconds, jobs[ROWS]),
        lambda: ROWS / in_child(pandas_seconds, folder / str(ROWS), folder / "pandas"),
    )
    ours, theirs = alternate(*sides, rounds=3)
    assert all(
        path.read_bytes() == (folder / "ours" / path.name).read_bytes() for path in (folder / "pandas").iterdir()
    )
    is_fast = compare(f"{ROWS} rows, planning included", ours, theirs, 3, "rows/s")
    small, large = (peak_memory(run_job, jobs[rows]) for rows in (4 * ROWS, 40 * ROWS))
    return (
        judge(f"% more memory than {small:.0f} MB with ten times the rows", [100 * (large / small - 1)], most=10)
        and is_fast
    )
