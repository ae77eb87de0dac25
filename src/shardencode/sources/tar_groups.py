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

_RANK = {name: rank for kind in FILE_KINDS.values() for rank, name in enumerate(kind.extensions)}
_SAMPLE_NAMES = {"cls", *(name for kind in KINDS.values() for name in kind.usual_names)}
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
    members: Iterable[Member], spool: IO[bytes], max_bytes: int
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

    groups = [(key, part) for key, group in groups for part in _loadable(group, max_bytes)]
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


def _loadable(group: dict[str, tuple[Member, int]], max_bytes: int) -> list[dict[str, tuple[Member, int]]]:
    """The group or, if that is too large, the samples that it would be separated into."""
    if sum(member.size for member, _ in group.values()) <= max_bytes:
        return [group]
    rest = dict(group)
    parts = [{field: rest.pop(field) for field in own} for own in _own_samples(group).values()]
    return [*parts, rest] if rest else parts


def _own_samples(fields: Collection[str]) -> dict[str, list[str]]:
    """By infix. `photo.v2.jpg` is a sample of its own, but `0001.mask.png` beside `0001.txt` belongs to that one."""
    by_infix = defaultdict(list)
    for field in fields:
        by_infix[_infix(field)].append(field)
    is_shared = not all(map(_is_picture, by_infix.pop("", ())))
    return {
        infix: own for infix, own in by_infix.items() if any(map(_is_picture, own)) and (len(own) > 1 or not is_shared)
    }


def _is_usual(field: str) -> bool:
    return without_compression(field).rpartition(".")[2] in _SAMPLE_NAMES


def _infix(field: str) -> str:
    """`v2` of `v2.jpg`, and of `v2.txt.gz`."""
    plain = without_compression(field)
    return (plain if plain.count(".") else field).rpartition(".")[0]


def _is_picture(field: str) -> bool:
    return field.rpartition(".")[2] in _RANK


def records_of(
    key: str, members: dict[str, Member], images: list[str], texts: list[str], notes: Counter[str]
) -> Iterator[Record]:
    """Usually one record. `images` and `texts` are the fields that the job names."""
    named = {name.lower().partition(".")[0] for name in (*images, *texts)}
    if not any(_is_usual(field) or field.partition(".")[0] in named for field in members):
        notes["stray file"] += len(members) or 1
        return
    pictures = [] if images else list(filter(_is_picture, members))
    if len(pictures) > 1 or (pictures and "." in pictures[0] and not any(text.lower() in members for text in texts)):
        yield from _separated(key, members, pictures, notes)
    else:
        yield _record(key, members)


def _separated(key: str, members: dict[str, Member], pictures: list[str], notes: Counter[str]) -> Iterator[Record]:
    rest = dict(members)
    for infix, own in _own_samples(members).items():
        # The infix as it was written: field names are in lower case.
        spelled = members[next(filter(_is_picture, own))].name.rpartition(".")[0][-len(infix) :]
        name = f"{key}.{spelled if spelled.lower() == infix else infix}"
        yield _record(name, {field[len(infix) + 1 :]: rest.pop(field) for field in own})
    plain = sorted((field for field in pictures if "." not in field), key=_RANK.__getitem__)
    if plain and any("." in field and field in rest for field in pictures):
        notes["further image taken for a field of its sample"] += 1
    if rest:
        yield _record(key, rest)
    for field in plain[1:]:
        problem = f"second image: {key}.{plain[0]} has the same key; set input.image to choose one for all samples"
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
