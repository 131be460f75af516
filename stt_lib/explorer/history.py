"""The search history, as it is stored. An alias is the key in the stored file, and must not change."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from stt_lib.datasets.tables import normalize_text

_MAX_ENTRIES = 200
ALIASED = ConfigDict(validate_by_name=True, serialize_by_alias=True)
type QueryText = Annotated[str, AfterValidator(lambda text: " ".join(normalize_text(text).split()))]
"""Normalized as a query table's is, so that a query stays the same one when it is saved and loaded."""


class StoredRequest(BaseModel):
    """A `Request` with one text and one reference at most, in which images are named by id."""

    model_config = ConfigDict(frozen=True)

    reference: str = ""
    text: QueryText = ""
    subject: str = ""
    like: tuple[str, ...] = ()
    unlike: tuple[str, ...] = ()
    positive_text: str | None = None
    negative_text: str | None = None

    def __bool__(self) -> bool:
        return bool(self.reference or self.text or self.like)

    @property
    def base(self) -> StoredRequest:
        """The reference and the text alone. Labels and edited captions belong to those."""
        return StoredRequest(reference=self.reference, text=self.text)

    @property
    def is_corrected(self) -> bool:
        return bool(self.subject) or self.positive_text is not None or self.negative_text is not None

    def with_changes(self, **changes: Any) -> StoredRequest:
        return self.model_copy(update=changes)

    def with_feedback(self, feedback: Mapping[str, bool | None]) -> StoredRequest:
        """Each id of `feedback` goes to `like` if it is True, to `unlike` if False, and to neither if None.

        >>> request = StoredRequest(like=("a", "b", "c")).with_feedback({"b": False, "c": None, "d": True})
        >>> request.like, request.unlike
        (('a', 'd'), ('b',))
        """
        merged = dict.fromkeys(self.like, True) | dict.fromkeys(self.unlike, False) | dict(feedback)
        like = tuple(file_id for file_id, is_liked in merged.items() if is_liked)
        unlike = tuple(file_id for file_id, is_liked in merged.items() if is_liked is False)
        return self.with_changes(like=like, unlike=unlike)


class HistoryEntry(BaseModel):
    model_config = ALIASED

    request: StoredRequest = Field(alias="search")
    feedback: dict[str, bool] = Field(default_factory=dict, alias="pointed")
    """Pending relevance feedback on the results, by id. Refine applies it."""


class History(BaseModel):
    """Each request appears once. A new one does not discard those that the user has stepped back over."""

    model_config = ALIASED

    entries: list[HistoryEntry] = Field(default_factory=list, alias="visits")

    @property
    def requests(self) -> list[StoredRequest]:
        return [entry.request for entry in self.entries]

    def get_feedback(self, request: StoredRequest) -> dict[str, bool]:
        return next((entry.feedback for entry in self.entries if entry.request == request), {})

    def set_feedback(self, request: StoredRequest, file_id: str, is_liked: bool | None) -> None:
        """None removes the feedback on `file_id`."""
        if request not in self.requests:  # the searches of another explorer have evicted it
            self.append(request)
        if is_liked is None:
            self.get_feedback(request).pop(file_id, None)
        else:
            self.get_feedback(request)[file_id] = is_liked

    def append(self, *requests: StoredRequest) -> None:
        """Add each non-empty request at the end, or move it there."""
        for request in filter(None, requests):
            others = [entry for entry in self.entries if entry.request != request]
            self.entries = [*others, HistoryEntry(search=request, pointed=self.get_feedback(request))][-_MAX_ENTRIES:]

    def get_neighbour(self, request: StoredRequest, step: int) -> StoredRequest | None:
        """The request before (-1) or after (1) `request`. One that is not in the history counts as its end."""
        requests = self.requests
        index = (requests.index(request) if request in requests else len(requests)) + step
        return requests[index] if 0 <= index < len(requests) else None
