"""What restoring did to one request, for the outcome record."""


class Tally:
    def __init__(self) -> None:
        self.restored = self.missing = 0
        self.reasoning_fields = self.reasoning_chars = 0
        self.rungs: dict[int, int | None] = {}  # By each turn's index; None is no match.
