"""How a build tells its caller what it is doing."""


class Progress:
    """Says nothing. Override both methods to show something."""

    def begin(self, stage: str, steps: int | None = None) -> None:
        pass

    def advance(self) -> None:
        pass
