"""How a matcher says no."""


class Declined(Exception):
    """A candidate is left alone. The reason is a sentence for `explain`."""

    def __init__(self, reason: str, figures: dict[str, float] | None = None) -> None:
        super().__init__(reason)
        self.reason = reason
        self.figures = figures or {}


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Declined(reason)
