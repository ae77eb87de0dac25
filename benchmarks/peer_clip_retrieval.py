"""Runs in the peer's venv: for each line of settings, `clip-retrieval inference`, and its rate by its own clock."""

import json
import os
import sys
import warnings
from pathlib import Path


class Timings(list):
    """In place of the peer's logger, whose own process would take a core for its imports during a short run."""

    __call__ = list.append

    def start(self) -> None:
        self.clear()

    def end(self) -> None:
        pass


if __name__ == "__main__":
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    warnings.simplefilter("ignore")

    import open_clip
    import torch
    from clip_retrieval import clip_inference

    timings = Timings()
    sys.modules["clip_retrieval.clip_inference.worker"].LoggerWriter = lambda **_: timings
    for line in sys.stdin:
        root, layers, workers, threads, batch = json.loads(line)
        output = Path(root, "theirs")
        open_clip.add_model_config(f"{root}/model/layers-{layers}.json")
        torch.set_num_threads(threads)
        clip_inference(
            f"{root}/in/{{00000..00001}}.tar",
            str(output),
            input_format="webdataset",
            clip_model=f"open_clip:layers-{layers}/{root}/model/peer.pt",
            batch_size=batch,
            num_prepro_workers=workers,
            enable_text=False,
            output_partition_count=1,
        )
        samples, seconds = (sum(batch[key] for batch in timings) for key in ("sample_count", "total_duration"))
        print(samples / seconds, file=answers, flush=True)
