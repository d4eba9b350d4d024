"""What reading a spec's tables found."""

from datetime import datetime

from pydantic import BaseModel


class DataSummary(BaseModel):
    events: int
    users: int  # With at least one event.
    items: int
    first_event: datetime
    last_event: datetime
    set_aside: dict[str, int]  # Rows, by table and reason.
    out_of_reach: float  # The share of events.
    warnings: list[str]

    def describe(self, set_aside_file: str) -> str:
        """A line of counts, and then one for each thing that deserves a look."""
        lines = [
            f"{self.events:,} events from {self.first_event:%Y-%m-%d} to {self.last_event:%Y-%m-%d}"
            f", {self.users:,} users, {self.items:,} items"
        ]
        if self.out_of_reach:
            lines.append(f"{self.out_of_reach:.1%} of events chose an item that was out of reach.")
        lines += [f"{rows:,} set aside ({reason})." for reason, rows in self.set_aside.items()]
        if self.set_aside:
            lines.append(f"Those rows are in {set_aside_file}")
        return "\n".join([*lines, *self.warnings])
