"""Encoders turn samples into arrays. `contract.py` says what one provides, and each type has a file.

These modules import torch only when a model is loaded, so that a login node needs none.
"""

TYPES = {
    "vq": "vq:VqSettings",
    "text": "text:TextSettings",
    "sentence": "sentence:SentenceSettings",
    "image": "image:ImageSettings",
    "timm": "timm:TimmSettings",
    "open_clip": "open_clip:OpenClipSettings",
    "vae": "vae:VaeSettings",
    "similarity": "similarity:SimilaritySettings",
    "classifier": "classifier:ClassifierSettings",
    "prompt": "prompt:PromptSettings",
    "scale": "numeric:ScaleSettings",
    "one_hot": "numeric:OneHotSettings",
}
