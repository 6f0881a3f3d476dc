"""What verification can conclude."""

import enum


class Verdict(enum.StrEnum):
    """The heading of the summary and of the report, and `verdict` in the JSON."""

    VERIFIED = "Verified"
    ROUNDING = "Differs by rounding"
    WITHIN_BUDGET = "Within the error budget"
    DELIBERATE = "Changed on purpose"
    ALL_SITES = "Checked rewrite by rewrite"
    SOME_SITES = "Verified in part"
    NOTHING = "Not verified"
    FAILED = "Verification failed"
