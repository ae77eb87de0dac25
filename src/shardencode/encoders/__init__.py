"""Encoders turn samples into arrays. These modules import torch only in `load`, so that a login node needs none."""

TYPES = {
    "vq": "vq:VqEncoder",
    "text": "text:TextEncoder",
    "image": "image:ImageEncoder",
    "timm": "timm:TimmEncoder",
    "open_clip": "open_clip:OpenClipEncoder",
    "vae": "vae:VaeEncoder",
    "scale": "numeric:ScaleEncoder",
    "one_hot": "numeric:OneHotEncoder",
}
