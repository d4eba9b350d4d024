"""What the gate decided, and why."""

from typing import Literal

from pydantic import BaseModel

Outcome = Literal["promote", "refuse", "await approval", "held", "backfill"]


class GateCheck(BaseModel):
    name: str
    passed: bool | None  # None: there was nothing to check, and `detail` says why.
    detail: str


class Verdict(BaseModel):
    outcome: Outcome
    headline: str
    findings: list[GateCheck]

    @property
    def explanation(self) -> str:
        failures = (
            f"- {each.name}: {each.detail}" for each in self.findings if each.passed is False
        )
        return "\n".join([self.headline, *failures])
