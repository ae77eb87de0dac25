"""What Ray Data and Daft apply to each batch: the fastest way that we know to CLIP's exact preprocessing and model."""

import functools
import threading
import time
from collections.abc import Iterable
from typing import Any

import numpy as np

_MEAN, _STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
_loading = threading.Lock()


@functools.cache
def _loaded(model: str) -> tuple[Any, float]:
    import torchvision.transforms.v2  # noqa: F401  It belongs to loading.
    import transformers

    transformers.logging.disable_progress_bar()
    return transformers.CLIPVisionModelWithProjection.from_pretrained(model).eval(), time.time()


def features(jpegs: Iterable[bytes], model: str, threads: int) -> tuple[np.ndarray, float]:
    """With the time at which this process had loaded the model. It keeps that from run to run, if the peer keeps it."""
    with _loading:
        network, ready = _loaded(model)
    import torch
    from torchvision.io import decode_jpeg
    from torchvision.transforms.v2 import InterpolationMode, functional

    def pixels(jpeg: bytes) -> torch.Tensor:
        image = decode_jpeg(torch.frombuffer(bytearray(jpeg), dtype=torch.uint8), "RGB")
        image = functional.resize(image, [224], InterpolationMode.BICUBIC)
        return functional.crop(image, (image.shape[1] - 224) // 2, (image.shape[2] - 224) // 2, 224, 224)

    torch.set_num_threads(threads)
    with torch.inference_mode():
        batch = torch.stack([pixels(jpeg) for jpeg in jpegs]).float()
        batch = functional.normalize(batch, [255 * each for each in _MEAN], [255 * each for each in _STD], inplace=True)
        return torch.nn.functional.normalize(network(pixel_values=batch).image_embeds).numpy(), ready
