"""An output's vectors as one array, and how alike its unrelated samples are."""

import tempfile
from functools import partial

import numpy as np

from shardencode.curate.progress import tracked
from shardencode.errors import UsageError
from shardencode.output import Chain, Finished
from shardencode.storage import in_parallel
from shardencode.storage.local import explained
from shardencode.wording import some, suggest

_LOWEST, _HIGHEST = 0.9, 0.98
_PAIRS = 4096


def vector_field(chain: Chain, finished: Finished, asked: str | None) -> str:
    """Unasked, it is the only vector, or the only one that was made from pictures."""
    forms = {name: form for part in chain.parts(finished) for name, form in part.receipt["fields"].items()}
    vectors = [name for name, form in forms.items() if "float" in form.get("dtype", "") and _is_vector(form["shape"])]
    if not vectors:
        raise UsageError(
            f"{chain.root} stores no vector for each sample, only {some(forms)}.\n"
            'Extend it with an encoder of type = "image", such as facebook/dinov2-small, and run dedup on that.'
        )
    if asked is not None:
        if asked not in vectors:
            raise UsageError(f"{chain.root} has no vector named {asked}. {suggest(asked, vectors)}")
        return asked
    choices = [name for name in vectors if _is_of_pictures(chain, name)] or vectors
    if choices[1:]:
        raise UsageError(f"{chain.root} has the vectors {some(vectors)}. Choose one, as in --field {choices[0]}")
    return choices[0]


def _is_vector(shape: list[int]) -> bool:
    return len(shape) == 1 and shape[0] > 1


def _is_of_pictures(chain: Chain, name: str) -> bool:
    holder = chain.fields[name]
    encoder = next(field.value.partition(".")[0] for field in holder.fields if field.name == name)
    return "pixels" in holder.manifest["encoders"].get(encoder, {})


def unit_vectors(chain: Chain, shards: list[Finished], field: str) -> np.ndarray:
    """In float16, in a temporary file, so that they need not fit in memory."""
    with explained("hold the vectors in", tempfile.gettempdir()), tempfile.TemporaryFile() as file:
        threads, width = 8 if chain.fields[field].sink.store.remote else 1, 0
        read = in_parallel(partial(_of_shard, chain, field), shards, threads)
        for finished, vectors in zip(tracked(shards, f"reading {field}"), read, strict=True):
            if vectors.shape[1] != (width := width or vectors.shape[1]):
                raise UsageError(f"{field} has another length in shard {finished.shard.number}. Use another --field.")
            file.write(vectors.data)
        file.flush()
        return np.asarray(np.memmap(file, np.float16, "r").reshape(-1, width))


def _of_shard(chain: Chain, field: str, finished: Finished) -> np.ndarray:
    import torch

    rows = [row[field] for _, row in chain.samples(finished, [field])]
    if len({np.shape(row) for row in rows}) > 1:
        raise UsageError(f"{field} differs in length within shard {finished.shard.number}. Use another --field.")
    vectors = torch.from_numpy(np.array(rows, np.float32))
    return torch.nn.functional.normalize(vectors).nan_to_num_().half().numpy()


def usual_threshold(vectors: np.ndarray) -> float:
    """Nine tenths of the way from unrelated samples to equal ones.

    Unrelated pictures have a cosine near 0 for DINOv2 and near 0.5 for CLIP, so no one number suits both.
    """
    first, second = (
        vectors[rows].astype(np.float32) for rows in np.random.default_rng(0).integers(len(vectors), size=(2, _PAIRS))
    )
    unrelated = np.quantile((first * second).sum(1), 0.25)
    return round(float(np.clip(1 - (1 - unrelated) / 10, _LOWEST, _HIGHEST)), 2)
