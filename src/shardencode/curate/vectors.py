"""An output's vectors as one array, and how alike its unrelated samples are."""

import tempfile
from functools import partial
from typing import Any

import numpy as np

from shardencode.curate.progress import tracked
from shardencode.errors import UsageError
from shardencode.output import Chain, Finished, forms_of
from shardencode.storage import in_parallel
from shardencode.storage.local import explained
from shardencode.wording import some, suggest

_LOWEST, _HIGHEST = 0.85, 0.98
_PAIRS = 4096


def vector_field(chain: Chain, finished: Finished, asked: str | None) -> str:
    """Unasked, it is the only vector, or the only one that was made from pictures."""
    forms = forms_of(chain.parts(finished))
    vectors = [
        name for name in forms if "float" in forms[name].get("dtype", "") and _is_vector(chain, name, forms[name])
    ]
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


def _is_vector(chain: Chain, name: str, form: dict[str, Any]) -> bool:
    """Of a clip, there is one for each frame."""
    is_pooled = _is_of_pictures(chain, name) and chain.definitions[name].value.endswith(".pooled")
    return len(form["shape"]) in (1, 1 + is_pooled) and form["shape"][-1] > 1


def _is_of_pictures(chain: Chain, name: str) -> bool:
    return "pixels" in chain.fields[name].manifest["encoders"].get(chain.definitions[name].value.partition(".")[0], {})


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
    rows = [row.mean(0, np.float32) if np.ndim(row) == 2 else row for row in rows]
    if len({np.shape(row) for row in rows}) > 1:
        raise UsageError(f"{field} differs in length within shard {finished.shard.number}. Use another --field.")
    vectors = torch.from_numpy(np.array(rows, np.float32))
    return torch.nn.functional.normalize(vectors).nan_to_num_().half().numpy()


def usual_threshold(vectors: np.ndarray) -> float:
    """85% of the way from unrelated samples to equal ones. A crop and a small copy of one picture are that close.

    Unrelated pictures have a cosine near 0 for DINOv2 and near 0.5 for CLIP, so no one number suits both.
    """
    first, second = (
        vectors[rows].astype(np.float32) for rows in np.random.default_rng(0).integers(len(vectors), size=(2, _PAIRS))
    )
    unrelated = np.quantile((first * second).sum(1), 0.25)
    return round(float(np.clip(1 - 0.15 * (1 - unrelated), _LOWEST, _HIGHEST)), 2)
