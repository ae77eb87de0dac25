import os

from huggingface_hub import constants


def download_from(url, monkeypatch):
    """For the rest of the test, this process downloads models from that server, into the folder `hf`."""
    assert url.startswith("http://127.0.0.1:")
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
    changes = {"ENDPOINT": url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": os.path.abspath("hf")}
    for name, value in (changes | {"HF_HUB_DISABLE_XET": True, "HF_HUB_OFFLINE": False}).items():
        monkeypatch.setattr(constants, name, value)
