"""Fetching each encoder's files, and finding its facts in them."""

from shardencode.encoders.contract import Facts
from shardencode.encoders.file_choice import ModelRequest
from shardencode.encoders.model_files import ModelFiles, fetch
from shardencode.encoders.sharing import Networks
from shardencode.job import Job
from shardencode.ledger.records import Manifest


def examine_encoders(job: Job, stored: Manifest | None) -> dict[str, Facts]:
    """A model from the Hub is fetched at the revision that the output began with."""
    pins = stored["models"] if stored else {}
    fetched: dict[ModelRequest, ModelFiles] = {}
    examined, networks = dict[str, Facts](), Networks()
    for name, settings in sorted(job.encoders.items(), key=lambda item: bool(item[1].leader)):
        requests = settings.model_requests()
        for key, request in requests.items():
            if request not in fetched:
                where = f"{settings.where}.{key}"
                fetched[request] = fetch(request, where, pins.get(where))
        files = {key: fetched[request] for key, request in requests.items()}
        given = Facts(
            name=name,
            settings=settings,
            stored=job.stored(name),
            files=files,
            leader=examined[settings.leader] if settings.leader else None,
            networks=networks,
        )
        examined[name] = settings.examine(given)
    for facts in examined.values():
        facts.settings.warn_of(facts, examined.values())
    return {name: examined[name] for name in job.encoders}
