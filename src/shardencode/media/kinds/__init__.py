"""The kinds of media. The name of each is also a key of [input], and an attribute of a sample."""

from typing import TYPE_CHECKING

from shardencode.media.decoder import Decoder
from shardencode.media.kinds import image, meta, text, video

KINDS: dict[str, type[Decoder]] = {
    "image": image.ImageDecoder,
    "video": video.VideoDecoder,
    "text": text.TextDecoder,
    "meta": meta.MetaDecoder,
}

if TYPE_CHECKING:  # It need know only the keys that are used outside their decoder.

    class MediaKeys(image.ImageKeys, video.VideoKeys, text.TextKeys):
        """The keys of [input] that say how to decode."""

else:
    MediaKeys = type("MediaKeys", tuple(kind.keys for kind in KINDS.values()), {"__module__": __name__})
