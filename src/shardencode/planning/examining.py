"""Fetching each encoder's files, and finding its facts in them."""

from shardencode.encoders.contract import Facts
from shardencode.encoders.model_files import ModelFiles, ModelRequest, fetch
from shardencode.job import Job
from shardencode.ledger.records import Manifest
from shardencode.planning.corrections import Corrections


def examine_encoders(job: Job, stored: Manifest | None, corrections: Corrections) -> dict[str, Facts]:
    """A model from the Hub is fetched at the revision that the output began with."""
    pins = stored["models"] if stored else {}
    fetched: dict[ModelRequest, ModelFiles] = {}
    examined = {}
    for name, settings in job.encoders.items():
        requests = settings.model_requests()
        for key, request in requests.items():
            if request not in fetched:
                fetched[request] = fetch(request, f"{settings.where}.{key}", pins.get(f"{settings.where}.{key}"))
        files = {key: fetched[request] for key, request in requests.items()}
        examined[name] = settings.examine(
            Facts(name=name, settings=settings, stored=job.stored(name), files=files, corrects=corrections.make)
        )
    return examined
