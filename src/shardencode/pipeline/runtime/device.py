"""The device that the encoders run on. All that is CUDA's alone is in `_Cuda`."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from shardencode.errors import Error, UsageError, first_line
from shardencode.pipeline.runtime.memory import Recycler

_AUTOCAST = {"fp16": torch.float16, "bf16": torch.bfloat16}

_WAY_ON = "Check the device; running again resumes."

Wait = Callable[[], float]


class Device:
    """Any device whose work is done when a call returns."""

    def __init__(self, device: torch.device) -> None:
        self.torch = device
        self.name = name_of(device)
        self._recycler = Recycler()
        # Is told the cause when the device is lost, and says how to go on.
        self.on_loss: Callable[[str], str] = lambda _: _WAY_ON

    def host_buffer(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> torch.Tensor:
        return torch.from_numpy(self._recycler.empty(shape, dtype))

    def clone(self, tensor: torch.Tensor) -> torch.Tensor:
        """Contiguous. On a CPU, torch would take a large one from the kernel page by page, for every batch."""
        if self.torch.type != "cpu" or not tensor.nbytes:
            return tensor.clone(memory_format=torch.contiguous_format)
        memory = self.host_buffer((tensor.nbytes,), np.dtype(np.uint8))
        return memory.view(tensor.dtype).view(tensor.shape).copy_(tensor)

    def now(self) -> Any:
        """The moment when the work that is queued so far will have ended."""
        return time.perf_counter()

    def seconds_between(self, first: Any, second: Any) -> float:
        """For moments that have passed."""
        return float(second - first)

    def begin_batch(self) -> None:
        self._began = self.now()

    def copy_in(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.torch)

    def copy_out(self, tensors: dict[str, torch.Tensor]) -> tuple[dict[str, torch.Tensor], Wait]:
        """Host tensors that are valid once the function has returned. It gives the batch's seconds on the device."""
        copies = {name: tensor.cpu() for name, tensor in tensors.items()}
        seconds = self.seconds_between(self._began, self.now())
        return copies, lambda: seconds

    def computing(self, precision: str, *, is_fused: bool, is_usual: bool) -> contextlib.AbstractContextManager[Any]:
        """`is_usual`: most of the encoder's batches have this one's shape."""
        if is_fused or precision not in _AUTOCAST:  # The fused path has its weights in that precision.
            return contextlib.nullcontext()
        return torch.autocast(self.torch.type, _AUTOCAST[precision])

    def free_memory(self) -> None:
        pass

    def peak_bytes(self) -> int | None:
        """The most that this process's tensors have taken at once, if the device counts that."""
        return None

    def raise_if_lost(self, error: Exception) -> None:
        """After an error of CUDA's, such as an illegal address, this process cannot use the card again."""
        cause = first_line(error)
        if isinstance(error, torch.AcceleratorError) or "CUDA error" in cause or not self._responds():
            raise Error(f"{self.name} failed: {cause}. {self.on_loss(cause)}") from None

    @contextlib.contextmanager
    def explained(self) -> Iterator[None]:
        """A GPU reports a fault at whichever call comes next."""
        try:
            yield
        except RuntimeError as error:
            self.raise_if_lost(error)
            raise Error(f"{self.name} failed: {first_line(error)}. {_WAY_ON}") from None

    def _responds(self) -> bool:
        return True


class _Cuda(Device):
    """A GPU, whose work is only queued when a call returns."""

    def __init__(self, device: torch.device, copy_stream: bool) -> None:
        super().__init__(device)
        torch.cuda.set_device(device)
        torch.zeros(1, device=device).item()
        self._compute = torch.cuda.current_stream(device)
        self._in, self._out = (torch.cuda.Stream(device) if copy_stream else self._compute for _ in range(2))

    def host_buffer(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> torch.Tensor:
        # torch keeps pinned blocks for reuse, and hands one out again only after the copies from it have ended.
        with torch.cuda.device(self.torch):
            return torch.empty(shape, dtype=torch.from_numpy(np.empty(0, dtype)).dtype, pin_memory=True)

    def now(self) -> Any:
        return self._compute.record_event(torch.cuda.Event(enable_timing=True))

    def seconds_between(self, first: Any, second: Any) -> float:
        return float(first.elapsed_time(second)) / 1000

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
            return self.seconds_between(began, ended)

        return copies, wait

    @contextlib.contextmanager
    def computing(self, precision: str, *, is_fused: bool, is_usual: bool) -> Iterator[None]:
        # With autocast, what is left in fp32 is there for its precision, as the nearest-code search is.
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = precision == "tf32"
        # Timing cuDNN's kernels pays only for a shape that recurs, and is safe only where the results are checked.
        was_timing = torch.backends.cudnn.benchmark
        torch.backends.cudnn.benchmark = was_timing or (is_fused and is_usual)
        try:
            with super().computing(precision, is_fused=is_fused, is_usual=is_usual):
                yield
        finally:
            torch.backends.cudnn.benchmark = was_timing

    def free_memory(self) -> None:
        torch.cuda.empty_cache()

    def peak_bytes(self) -> int:
        return torch.cuda.max_memory_allocated(self.torch)

    def _responds(self) -> bool:
        """Triton, cuDNN and cuBLAS each have their own words for a lost card."""
        try:
            torch.cuda.synchronize(self.torch)
        except RuntimeError:
            return False
        return True


def find_device(asked: str, local_rank: int = 0, was_given_gpu: bool = False) -> torch.device:
    """With --gpus-per-task a rank sees one GPU. With --gres it sees the node's, and takes its own."""
    if asked in ("auto", "cuda"):
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        if not count and asked == "auto" and not was_given_gpu:
            return torch.device("cpu")
        asked = f"cuda:{local_rank % max(count, 1)}"
    try:
        device = torch.device(asked)
    except RuntimeError:
        raise UsageError(f"--device {asked} is unknown. Use cpu, cuda, or a GPU's number as in cuda:1.") from None
    with _usable(device, "this rank was allocated a GPU, and " if was_given_gpu else ""):
        name_of(device)
    return device


def open_device(device: torch.device, copy_stream: bool) -> Device:
    with _usable(device):
        if device.type == "cuda":
            return _Cuda(device, copy_stream)
        torch.zeros(1, device=device)
        return Device(device)


def name_of(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


@contextlib.contextmanager
def _usable(device: torch.device, start: str = "") -> Iterator[None]:
    try:
        yield
    except (RuntimeError, AssertionError, AttributeError, ImportError) as error:
        raise Error(
            f"{start}torch cannot use {device}: {first_line(error)}\n"
            "Check the driver and torch's build, or give --device cpu."
        ) from None


def gpu_count() -> int:
    return torch.cuda.device_count()
