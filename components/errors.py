"""The exceptions that are shown to users, and the reasons for which a photo is rejected."""

from enum import StrEnum


class FaceageError(Exception):
    """An error in the input or the environment. Its message names the cause, and has no traceback."""


class RejectionReason(StrEnum):
    """Why a photo is dropped. A photo is counted under the first reason that applies, in this order."""

    MISSING = "photo missing"
    DAMAGED_ARCHIVE = "damaged archive"
    NO_LABEL = "no label"
    IMPOSSIBLE_AGE = "impossible age"
    UNREADABLE = "unreadable"
    TOO_LARGE = "too large"
    TOO_SMALL = "too small"
    NO_FACE = "no face"
    CONFLICTING_DUPLICATE = "duplicates disagree on age"
    DUPLICATE = "exact duplicate"
    NEAR_DUPLICATE = "near duplicate"
    TINY_FACE = "tiny face"
    POSE = "extreme pose"
    BLUR = "blurred"
    OCCLUDED = "covered face"
    BIRTH_YEAR = "age at odds with birth year"
    WRONG_PERSON = "wrong person"
    WRONG_AGE = "age far from estimate"
    HELD_OUT_PERSON = "person also in validation or test"


class RejectedImageError(FaceageError):
    """One image cannot be used. `reason` is the category, and `detail` the evidence."""

    def __init__(self, reason: RejectionReason, detail: str) -> None:
        super().__init__(f"{reason}: {detail}")
        self.reason = reason
        self.detail = detail

    def __reduce__(self) -> tuple:
        return type(self), (self.reason, self.detail)
