"""What chance does to a stored sample on its way into a batch. It all follows from the sample's one draw."""

import numpy as np

from shardencode.training.captions import Captions
from shardencode.training.contents import Contents, Item
from shardencode.training.latents import Latents


class Drawing:
    """For the samples of one output."""

    def __init__(self, contents: Contents, asked: list[str], latents: str | None, caption_dropout: float) -> None:
        self._latents = Latents(contents, latents == "sample", asked) if latents else None
        self.chosen = self._latents.chosen if self._latents else list(contents.chosen(asked))  # Stored fields to give.
        self.fields = self._latents.fields if self._latents else self.chosen  # To read.
        self._captions, self._dropout = Captions(contents, self.chosen), caption_dropout
        self.picked = self._captions.with_rows if latents else []  # Fields that lose their axis of captions.
        if caption_dropout:
            self._captions.load_empty_prompt()
        # A batch that must have one length cannot hold the empty prompt beside a caption.
        padded = contents.padded(contents.forms)
        varying = [name for name in self._captions.emptied if -1 in contents.forms[name].get("shape", ())]
        self._drops_batches = any(name not in padded for name in varying)
        self._unasked = sorted({*self._captions.negatives.values()} - {*self.fields})
        self.fields = [*self.fields, *self._unasked]

    def __call__(self, item: Item, draw: float, batchs_draw: float) -> Item:
        if (batchs_draw if self._drops_batches else draw) < self._dropout:
            item = self._captions.dropped(item)
        item = {name: value for name, value in item.items() if name not in self._unasked}
        if not self._latents:
            return item
        chance = np.random.Generator(np.random.PCG64(int(draw * 2**53)))
        return self._latents.draw(self._captions.drawn(item, chance.random()), chance)
