"""The device that the encoders run on. All that is CUDA's alone is in `_Cuda`."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from shardencode.errors import Error, UsageError
from shardencode.pipeline.memory import Recycler
from shardencode.run_options import RunOptions

_AUTOCAST = {"fp16": torch.float16, "bf16": torch.bfloat16}

Wait = Callable[[], float]


class Device:
    """Any device whose work is done when a call returns."""

    def __init__(self, device: torch.device) -> None:
        self.torch = device
        self.name = device.type
        self._recycler = Recycler()

    def host_buffer(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> torch.Tensor:
        return torch.from_numpy(self._recycler.empty(shape, dtype))

    def begin_batch(self) -> None:
        self._started = time.perf_counter()

    def copy_in(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.torch)

    def copy_out(self, tensors: dict[str, torch.Tensor]) -> tuple[dict[str, torch.Tensor], Wait]:
        """Host tensors that are valid once the function has returned. It gives the batch's seconds on the device."""
        copies = {name: tensor.cpu() for name, tensor in tensors.items()}
        seconds = time.perf_counter() - self._started
        return copies, lambda: seconds

    def computing(self, precision: str) -> contextlib.AbstractContextManager[Any]:
        if precision not in _AUTOCAST:
            return contextlib.nullcontext()
        return torch.autocast(self.torch.type, _AUTOCAST[precision])

    def free_memory(self) -> None:
        pass

    @contextlib.contextmanager
    def explained(self) -> Iterator[None]:
        """A GPU reports a fault at whichever call comes next."""
        try:
            yield
        except RuntimeError as error:
            cause = str(error).strip().partition("\n")[0]
            raise Error(f"{self.name} failed: {cause}\nCheck the device; running again resumes.") from None


class _Cuda(Device):
    def __init__(self, device: torch.device, copy_stream: bool) -> None:
        super().__init__(device)
        torch.cuda.set_device(device)
        torch.zeros(1, device=device).item()
        self.name = torch.cuda.get_device_name(device)
        self._compute = torch.cuda.current_stream(device)
        self._in, self._out = (torch.cuda.Stream(device) if copy_stream else self._compute for _ in range(2))

    def host_buffer(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> torch.Tensor:
        # torch keeps pinned blocks for reuse, and hands one out again only after the copies from it have ended.
        with torch.cuda.device(self.torch):
            return torch.empty(shape, dtype=torch.from_numpy(np.empty(0, dtype)).dtype, pin_memory=True)

    def begin_batch(self) -> None:
        self._began = self._compute.record_event(torch.cuda.Event(enable_timing=True))

    def copy_in(self, tensor: torch.Tensor) -> torch.Tensor:
        with torch.cuda.stream(self._in):
            copy = tensor.to(self.torch, non_blocking=True)
        if self._in is not self._compute:
            self._compute.wait_stream(self._in)
            copy.record_stream(self._compute)
        return copy

    def copy_out(self, tensors: dict[str, torch.Tensor]) -> tuple[dict[str, torch.Tensor], Wait]:
        if self._out is not self._compute:
            self._out.wait_stream(self._compute)
            for tensor in tensors.values():
                if tensor.is_cuda:
                    tensor.record_stream(self._out)
        with torch.cuda.stream(self._out):
            copies = {name: tensor.to("cpu", non_blocking=True) for name, tensor in tensors.items()}
        began, ended = self._began, self._out.record_event(torch.cuda.Event(enable_timing=True, blocking=True))

        def wait() -> float:
            ended.synchronize()
            return float(began.elapsed_time(ended)) / 1000

        return copies, wait

    @contextlib.contextmanager
    def computing(self, precision: str) -> Iterator[None]:
        # With autocast, what is left in fp32 is there for its precision, as the nearest-code search is.
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = precision == "tf32"
        with super().computing(precision):
            yield

    def free_memory(self) -> None:
        torch.cuda.empty_cache()


def open_device(options: RunOptions, local_rank: int = 0, was_given_gpu: bool = False) -> Device:
    """With --gpus-per-task a rank sees one GPU. With --gres it sees the node's, and takes its own."""
    if options.device in ("auto", "cuda"):
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        if not count and options.device == "auto" and not was_given_gpu:
            return Device(torch.device("cpu"))
        name = f"cuda:{local_rank % max(count, 1)}"
    else:
        name = options.device
    try:
        device = torch.device(name)
    except RuntimeError:
        raise UsageError(f"--device {name} is unknown. Use cpu, cuda, or a GPU's number as in cuda:1.") from None
    try:
        if device.type == "cuda":
            return _Cuda(device, options.copy_stream)
        torch.zeros(1, device=device)
        return Device(device)
    except (RuntimeError, AssertionError, AttributeError, ImportError) as error:
        given = "this rank was allocated a GPU, and " if was_given_gpu else ""
        raise Error(
            f"{given}torch cannot use {name}: {str(error).strip().splitlines()[0]}\n"
            "Check the driver and torch's build, or give --device cpu."
        ) from None


def gpu_count() -> int:
    return torch.cuda.device_count()
