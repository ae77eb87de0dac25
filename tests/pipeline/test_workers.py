from contextlib import closing

import numpy as np

from shardencode.pipeline.runtime.queues import Halt
from shardencode.pipeline.runtime.workers import Workers


def test_an_array_that_is_larger_than_a_slot_arrives_whole():
    with closing(Workers(np.arange, 1, Halt())) as workers, workers.submit(5_000_000)() as result:
        assert result.nbytes > 32 << 20 and np.array_equal(result, np.arange(5_000_000))
