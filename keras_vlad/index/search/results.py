"""The results that a search returns."""

from __future__ import annotations  # `inspect.signature` would evaluate the `TYPE_CHECKING` names.

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import compress
from typing import TYPE_CHECKING, Any, Literal

from keras_vlad.core.errors import NoFaceError
from keras_vlad.core.quoting import quote_name
from keras_vlad.data.item import Item
from keras_vlad.index.extraction.extractor import EntryFeatures
from keras_vlad.index.search.pipeline import RankedCandidates
from keras_vlad.index.storage.relocation import resolve_record
from keras_vlad.index.storage.store import Store

if TYPE_CHECKING:
    from keras_vlad.faces import Face


@dataclass(frozen=True, slots=True, kw_only=True)
class Match(Item):
    """A retrieved entry.

    Args:
        score: The cosine similarity with the query: 1 for an identical image.
        confidence: Comparable across queries. Higher is better.
        row: The zero-based entry ID, in insertion order. Removing entries may renumber the others.
    """

    score: float
    confidence: float
    row: int

    def to_json(self) -> dict[str, Any]:
        """Returns an element of `matches` or `rejected` in `search --json`."""
        values = {"path": self.path, "score": self.score, "confidence": self.confidence}
        values |= omit_none(position=self.position or None, person=self.person, place=self.place)
        return values | omit_none(time=self.time, box=self.box, columns=self.columns)

    def __str__(self) -> str:
        name, summary = quote_name(self.path or str(self.row)) + _format_time(self), quote_name(self.summary)
        return f"{self.score:6.3f}  confidence {self.confidence:.2f}  {name}  {summary}".rstrip()


@dataclass(frozen=True, kw_only=True)
class SearchResult:
    """The result of one query.

    Args:
        item: The query's metadata: its path, and the time of a frame or the box of a face.
        matches: The entries that pass the threshold, best first.
        verdict: `"match"`, `"unknown"`, `"no_face"` if no face was detected, or `None` without a threshold.
        rejected: The nearest entries that do not pass the threshold.
        error: Why the query, or a member of its set, could not be read.
        face: The detected face that was the query. In a video, `face.track` holds its frames.
    """

    item: Item = field(default=Item())
    matches: tuple[Match, ...] = ()
    verdict: Literal["match", "unknown", "no_face"] | None = None
    rejected: tuple[Match, ...] = ()
    error: str | None = None
    face: Face | None = field(default=None, compare=False, repr=False)

    @property
    def query(self) -> str | None:
        """The query's path, if it has one."""
        return self.item.path

    def to_json(self) -> dict[str, Any]:
        """Returns one line of `search --json`."""
        line = {"query": self.query} | omit_none(time=self.item.time, box=self.item.box)
        if track := self.face and self.face.track:
            weighted = zip(track.frames, track.contributions.tolist(), strict=True)
            frames = [{"time": item.time, "box": item.box, "contribution": value} for item, value in weighted]
            line |= {"start": track.start, "end": track.end, "frames": frames}
        line["matches"] = [match.to_json() for match in self.matches]
        if self.verdict:
            line |= {"verdict": self.verdict, "rejected": [match.to_json() for match in self.rejected]}
        return line | omit_none(error=self.error)

    def __str__(self) -> str:
        track = self.face and self.face.track
        time = f" from {track.start:.2f} to {track.end:.2f} s" if track else _format_time(self.item)
        box = ", face at {:.0f}, {:.0f}".format(*self.item.box) if self.item.box else ""
        title = f"{quote_name(self.query or 'Query')}{time}{box}"
        if self.verdict == "no_face":
            return f"{title}: no face was found"
        if self.verdict == "unknown":
            note = f" (the nearest has confidence {self.rejected[0].confidence:.2f})" if self.rejected else ""
            return f"{title}: unknown, no match{note}"
        status = ": match" if self.verdict else ": cannot be read" if self.error and not self.matches else ""
        return "\n  ".join([title + status, *map(str, self.matches)])


def build_search_results(
    store: Store, queries: Sequence[EntryFeatures], ranked: RankedCandidates
) -> Iterator[SearchResult]:
    """Yields the result of each query, joining its candidates with their records."""
    entry_ids = ranked.entry_ids
    records = (resolve_record(record, store) for record in store.iter_records(entry_ids[entry_ids >= 0]))
    columns = entry_ids.tolist(), ranked.scores.tolist(), ranked.confidences.tolist()
    for query_index, (query, *candidates) in enumerate(zip(queries, *columns, strict=True)):
        matches = [
            Match.from_record(next(records), score=score, confidence=confidence, row=entry_id)
            for entry_id, score, confidence in zip(*candidates, strict=True)
            if entry_id >= 0
        ]
        errors = [str(error) for error in query.errors if not isinstance(error, NoFaceError)]
        make_result = partial(SearchResult, item=query.item, face=query.face, error=" ".join(errors) or None)
        if query.descriptor is None:
            yield make_result(verdict=None if errors else "no_face")
        elif ranked.is_accepted is None or not ranked.has_verdict[query_index]:
            yield make_result(matches=tuple(matches))
        else:
            is_accepted = ranked.is_accepted[query_index][entry_ids[query_index] >= 0]
            accepted, rejected = tuple(compress(matches, is_accepted)), tuple(compress(matches, ~is_accepted))
            yield make_result(matches=accepted, verdict="match" if accepted else "unknown", rejected=rejected)


def omit_none(**values: object) -> dict[str, Any]:
    """Returns the keyword arguments that are not `None`."""
    return {name: value for name, value in values.items() if value is not None}


def _format_time(item: Item) -> str:
    return "" if item.time is None else f" at {item.time:.2f} s"
