"""What `Loader.state_dict` gives, and the checks on one that is loaded."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from shardencode.errors import UsageError
from shardencode.training.mixing import Grain
from shardencode.training.schedule import Leg, Short

_VERSION = 2


class Position(NamedTuple):
    """How far all ranks have come."""

    epoch: int  # As `set_epoch` gave it.
    grain: Grain  # As the epoch began. A repair may add an index since, which must not change its order.
    legs: tuple[Leg, ...]  # None at its start.

    def going_on(self, leg: Leg) -> "Position":
        """With a last leg of that kind. One that a state of version 1 began ends as it would have."""
        legs = tuple(leg for leg in self.legs if leg.steps)
        last = legs and legs[-1]._replace(steps=0, short=legs[-1].short or Short.SMALL_BUCKETS)
        return self._replace(legs=legs if last == leg else (*legs, leg))

    def after_a_step(self) -> "Position":
        return self._replace(legs=(*self.legs[:-1], self.legs[-1]._replace(steps=self.legs[-1].steps + 1)))


def as_state(position: Position, output: int, seed: int) -> dict[str, Any]:
    """Its keys never change, and it holds only numbers, so that any kind of checkpoint can hold it."""
    return {
        "version": _VERSION,
        "output": output,
        "seed": seed,
        "epoch": position.epoch,
        "chunk_rows": position.grain.chunk_rows,
        "in_order": int(position.grain.in_order),
        "legs": [list(map(int, leg)) for leg in position.legs if leg.steps],
    }


def position_in(state: Mapping[str, Any], root: str, output: int, seed: int, hint: str) -> Position:
    """The `hint` says more of what it may have been saved for."""
    try:
        if state["version"] > _VERSION:
            raise UsageError("this state was saved by a newer release of shardencode. Upgrade it.")
        saved_for, saved_seed = int(state["output"]), int(state["seed"])
        legs = tuple(_leg(*map(int, leg)) for leg in state["legs"])
        position = Position(int(state["epoch"]), Grain(int(state["chunk_rows"]), bool(state["in_order"])), legs)
        if any(number < 1 for numbers in (*(leg[:3] for leg in legs), position.grain[:1]) for number in numbers):
            raise ValueError
    except (KeyError, IndexError, TypeError, ValueError):
        raise UsageError("this is not a state of a shardencode.Loader. Pass what its state_dict() gave.") from None
    if saved_for != output:
        raise UsageError(
            f"this state is not of {root} as it is now. It was saved for another output or split, for other repeats "
            f"or fields with buckets, or before the output's samples changed.{hint}\n"
            f"Open what it was saved for or, to begin its epoch again, call set_epoch({position.epoch}) in its place."
        )
    if saved_seed != seed:
        raise UsageError(f"this state was saved with seed={saved_seed}, and this Loader has {seed}. Use the same seed.")
    return position


def _leg(world_size: int, batch_size: int, steps: int, short: int = Short.NONE) -> Leg:
    return Leg(world_size, batch_size, steps, Short(short))
