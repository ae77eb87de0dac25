"""The kinds of media. The name of each is also a key of [input], and an attribute of a sample."""

from shardencode.media.decoder import Decoder
from shardencode.media.kinds import image, meta, text

KINDS: dict[str, type[Decoder]] = {
    "image": image.ImageDecoder,
    "text": text.TextDecoder,
    "meta": meta.MetaDecoder,
}


class MediaKeys(image.ImageKeys, text.TextKeys, meta.MetaKeys):
    """The keys of [input] that say how to decode."""
