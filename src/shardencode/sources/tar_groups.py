"""Which members of a tar make one sample."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from typing import IO

from shardencode.media.containers import without_compression
from shardencode.media.kinds import KINDS
from shardencode.media.tarstream import Member
from shardencode.reasons import over_limit
from shardencode.sample import Record
from shardencode.sources.base import FILE_KINDS

# Both are by the kind of a sample's own file.
_RANK = {kind: {name: rank for rank, name in enumerate(each.extensions)} for kind, each in FILE_KINDS.items()}
_ALWAYS_USUAL = {"cls", *(name for kind in KINDS.values() if not kind.asked_by for name in kind.usual_names)}
_SAMPLE_NAMES = {kind: _ALWAYS_USUAL.union(each.usual_names) for kind, each in FILE_KINDS.items()}
_LITTER = re.compile(r"(?:^|/)(?:\._[^/]*$|__MACOSX/|Thumbs\.db$|desktop\.ini$)|^__[^/]*__(?:/|$)")
_MAX_LINK_HOPS = 16


class Scattered(Exception):
    """One pass cannot read the tar, as when a sample's members are not side by side."""


def adjacent_groups(members: Iterable[Member], max_bytes: int) -> Iterator[tuple[str, dict[str, Member]]]:
    seen: dict[str, str] = {}
    current, size = "", 0
    group: dict[str, Member] = {}
    for member in members:
        key, field = _key_and_field(member.name)
        if not field:
            yield key, {}
            continue
        if member.link is not None:
            raise Scattered
        if key != current or field in group:
            if group:
                seen[current] = "/".join(("", *group, ""))
                yield current, group
            if key in seen and f"/{field}/" not in seen[key]:
                raise Scattered
            current, group, size = key, {}, 0
        size += member.size
        group[field] = _within(member, size, max_bytes)
        if size > max_bytes and "." in field:  # These may be many samples, such as frame.1.jpg, frame.2.jpg, ...
            raise Scattered
    if group:
        yield current, group


def gathered_groups(
    members: Iterable[Member], spool: IO[bytes], max_bytes: int, kind: str
) -> Iterator[tuple[str, dict[str, Member], float]]:
    """Groups in the order of their first members, and how far each is through. The data waits in `spool`."""
    by_name: dict[str, tuple[Member, int]] = {}
    groups: list[tuple[str, dict[str, tuple[Member, int]]]] = []
    latest: dict[str, dict[str, tuple[Member, int]]] = {}
    for member in members:
        located = by_name[_normal(member.name)] = (replace(member, data=None), spool.tell())
        spool.write(member.data or b"")
        key, field = _key_and_field(member.name)
        if not field:
            groups.append((key, {}))
            continue
        if key not in latest or field in latest[key]:
            latest[key] = {}
            groups.append((key, latest[key]))
        latest[key][field] = located

    groups = [(key, part) for key, group in groups for part in _loadable(group, max_bytes, kind)]
    for done, (key, group) in enumerate(groups, 1):
        loaded, size = {}, 0
        for field, (member, offset) in group.items():
            member, offset = _follow(member, offset, by_name)
            size += member.size
            loaded[field] = member = _within(member, size, max_bytes)
            if not member.problem:
                spool.seek(offset)
                loaded[field] = replace(member, data=spool.read(member.size))
        yield key, loaded, done / len(groups)


def _loadable(group: dict[str, tuple[Member, int]], max_bytes: int, kind: str) -> list[dict[str, tuple[Member, int]]]:
    """The group or, if that is too large, the samples that it would be separated into."""
    if sum(member.size for member, _ in group.values()) <= max_bytes:
        return [group]
    rest = dict(group)
    parts = [{field: rest.pop(field) for field in own} for own in _own_samples(group, kind).values()]
    return [*parts, rest] if rest else parts


def _own_samples(fields: Collection[str], kind: str) -> dict[str, list[str]]:
    """By infix. `photo.v2.jpg` is a sample of its own, but `0001.mask.png` beside `0001.txt` belongs to that one."""
    by_infix = defaultdict(list)
    for field in fields:
        by_infix[_infix(field)].append(field)
    is_shared = not all(_is_picture(field, kind) for field in by_infix.pop("", ()))
    return {infix: own for infix, own in by_infix.items() if _pictures(own, kind) and (len(own) > 1 or not is_shared)}


def _is_usual(field: str, kind: str) -> bool:
    return without_compression(field).rpartition(".")[2] in _SAMPLE_NAMES[kind]


def _infix(field: str) -> str:
    """`v2` of `v2.jpg`, and of `v2.txt.gz`."""
    plain = without_compression(field)
    return (plain if plain.count(".") else field).rpartition(".")[0]


def _is_picture(field: str, kind: str) -> bool:
    return field.rpartition(".")[2] in _RANK[kind]


def _pictures(fields: Iterable[str], kind: str) -> list[str]:
    """The files that could each be a sample's own. A picture beside a video is only its thumbnail."""
    found = [field for field in fields if field.rpartition(".")[2] in _RANK[kind]]
    if len(found) < 2:
        return found
    shown = {_infix(field) for field in found if not _is_picture(field, "image")}
    return [field for field in found if _infix(field) not in shown or not _is_picture(field, "image")]


def records_of(
    key: str, members: dict[str, Member], kind: str, images: list[str], texts: list[str], notes: Counter[str]
) -> Iterator[Record]:
    """Usually one record. `images` and `texts` are the fields that the job names."""
    named = {name.lower().partition(".")[0] for name in (*images, *texts)}
    if not any(_is_usual(field, kind) or field.partition(".")[0] in named for field in members):
        notes["stray file"] += len(members) or 1
        return
    pictures = [] if images else _pictures(members, kind)
    if len(pictures) > 1 or (pictures and "." in pictures[0] and not any(text.lower() in members for text in texts)):
        yield from _separated(key, members, kind, pictures, notes)
    else:
        yield _record(key, members)


def _separated(
    key: str, members: dict[str, Member], kind: str, pictures: list[str], notes: Counter[str]
) -> Iterator[Record]:
    rest = dict(members)
    for infix, own in _own_samples(members, kind).items():
        # The infix as it was written: field names are in lower case.
        spelled = members[_pictures(own, kind)[0]].name.rpartition(".")[0][-len(infix) :]
        name = f"{key}.{spelled if spelled.lower() == infix else infix}"
        yield _record(name, {field[len(infix) + 1 :]: rest.pop(field) for field in own})
    plain = sorted((field for field in pictures if "." not in field), key=_RANK[kind].__getitem__)
    if plain and any("." in field and field in rest for field in pictures):
        notes["further image taken for a field of its sample"] += 1
    if rest:
        yield _record(key, rest)
    for field in plain[1:]:
        problem = f"second {kind}: {key}.{plain[0]} has the same key; set input.{kind} to choose one for all samples"
        yield Record(f"{key}.{field}", {}, problem=problem)


def _record(key: str, members: dict[str, Member]) -> Record:
    problem = next((member.problem for member in members.values() if member.problem), None)
    return Record(key, {} if problem else {field: member.data for field, member in members.items()}, problem=problem)


def _follow(member: Member, offset: int, by_name: dict[str, tuple[Member, int]]) -> tuple[Member, int]:
    link = member
    for _ in range(_MAX_LINK_HOPS):
        if member.link is None:
            return member, offset
        target = _normal(posixpath.join(posixpath.dirname(member.name) if member.symbolic else "", member.link))
        if target not in by_name:
            break
        member, offset = by_name[target]
    return replace(link, problem=f"broken link: {link.name} points to {link.link}, which is not in the tar"), 0


def _within(member: Member, total: int, max_bytes: int) -> Member:
    if total <= max_bytes or member.problem:
        return member
    return replace(
        member, data=None, problem=over_limit("max_sample_mb", "sample too large: its members together are over")
    )


def _normal(name: str) -> str:
    return posixpath.normpath(name).lstrip("/")


def _key_and_field(name: str) -> tuple[str, str]:
    """The field is empty for a file that can be no part of a sample."""
    if "/" in name:
        name = _normal(name)
    dot = name.find(".", name.rfind("/") + 2)
    if dot < 0 or _LITTER.search(name):
        return name, ""
    return name[:dot], name[dot + 1 :].lower()
