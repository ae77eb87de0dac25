import multiprocessing
import time

import numpy as np
import pytest
from PIL import Image
from support.cases import saved

from shardencode.media.budget import PixelBudget
from shardencode.media.images import decode_image
from shardencode.options import RunOptions
from shardencode.pipeline.runtime.queues import Halt
from shardencode.pipeline.runtime.workers import Workers

FORK = multiprocessing.get_context("fork")


def test_workers_together_hold_no_more_pixels_than_the_bound(monkeypatch):
    monkeypatch.setattr(RunOptions, "max_pixels", 10_000)
    held = FORK.Value("i", 0)

    def decode(data):
        pixels = np.prod(decode_image(data, orient=True, on_white=True, max_pixels=10**6, draft=None).size)
        with held.get_lock():
            held.value += int(pixels)
            together = held.value
        time.sleep(0.03)
        with held.get_lock():
            held.value -= int(pixels)
        return together

    workers, seen = Workers(decode, 4, Halt()), []
    try:
        for ticket in [workers.submit(saved(Image.new("L", (100, rows)))) for rows in [100, 60, 60, 30] * 3]:
            with ticket() as together:
                seen.append(together)
    finally:
        workers.close()
    assert max(seen) == 10_000


@pytest.mark.parametrize(("pixels", "waits"), [(99, False), (1600, False), (1700, True), (10**9, True)])
def test_an_image_waits_only_for_room_and_a_killed_worker_leaves_its_own(pixels, waits):
    budget, entered = PixelBudget(3200), [FORK.Event(), FORK.Event()]

    def hold(size, event):
        budget.make_room(size)
        event.set()
        time.sleep(60)

    first, second = (FORK.Process(target=hold, args=pair) for pair in zip((1600, pixels), entered, strict=True))
    try:
        first.start()
        assert entered[0].wait(30)
        second.start()
        assert entered[1].wait(0.2 if waits else 30) != waits
        first.kill()
        assert entered[1].wait(30)
    finally:
        for process in filter(FORK.Process.is_alive, (first, second)):
            process.kill()
            process.join()
        budget.close()
