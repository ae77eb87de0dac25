"""A stored output or a chain of them, opened from its own files alone."""

from shardencode.output.chain import UNFINISHED, Chain, Finished, beside, link_to
from shardencode.output.completeness import Completeness
from shardencode.output.reader import ChainReader, Part, forms_of
from shardencode.output.single import NoOutput, Output, stored

__all__ = [
    "UNFINISHED",
    "Chain",
    "ChainReader",
    "Completeness",
    "Finished",
    "NoOutput",
    "Output",
    "Part",
    "beside",
    "forms_of",
    "link_to",
    "stored",
]
