"""Fetching each encoder's files, and finding its facts in them."""

from functools import partial

from shardencode.encoders.contract import Facts
from shardencode.encoders.file_choice import ModelRequest
from shardencode.encoders.model_files import ModelFiles, fetch
from shardencode.encoders.sharing import Networks
from shardencode.job import Job
from shardencode.job.building import build_job
from shardencode.ledger.records import Manifest


def with_findings(job: Job, stored: Manifest | None) -> Job:
    """The job with the outputs that only its encoders' models can tell."""
    pins = stored["models"] if stored else {}

    def fetch_for(table: str, key: str, request: ModelRequest) -> ModelFiles:
        return fetch(request, f"{table}.{key}", pins.get(f"{table}.{key}"))

    open_ones = {name: each for name, each in job.encoders.items() if each.must_discover}
    findings = {
        name: each.findings or each.discover(partial(fetch_for, each.where)) for name, each in open_ones.items()
    }
    return build_job(job.file, findings) if findings else job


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
