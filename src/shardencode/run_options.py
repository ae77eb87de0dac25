"""The [run] table: settings that may change between runs."""

from typing import Literal

from shardencode.options import Options, option


class RunOptions(Options):
    batch_size: int = option(default=64, minimum=1)
    device: str = "auto"
    workers: int | None = option(default=None, minimum=0)
    threads: int | None = option(default=None, minimum=1)
    writing_threads: int = option(default=8, minimum=1)
    open_writers: int = option(default=4, minimum=1)
    queue_mb: int = option(default=32, minimum=1)
    compile: bool = False
    kernels: Literal["auto", "fused", "plain"] = "auto"
    copy_stream: bool | None = None
    resize_on_device: bool = False
    sample_limit: int | None = option(default=None, minimum=1)
    log_seconds: float = option(default=30.0, minimum=0.1)

    max_bad_fraction: float = option(default=0.1, minimum=0)
    max_bad_samples: int = option(default=5, minimum=0)
    max_failed_in_row: int = option(default=5, minimum=1)
    max_idle_requeues: int = option(default=3, minimum=1)
    stall_seconds: float = option(default=1800.0, minimum=1)
    start_seconds: float = option(default=1800.0, minimum=1)

    max_pixels: int = option(default=250_000_000, minimum=1)
    max_sample_mb: int = option(default=256, minimum=1)
    max_caption_chars: int = option(default=100_000, minimum=1)
    max_json_mb: int = option(default=16, minimum=1)
    max_json_depth: int = option(default=100, minimum=1)
    max_expansion: int = option(default=200, minimum=1)
