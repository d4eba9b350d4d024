"""The outcome of validating an export."""

from typing import Any

from pydantic import BaseModel, Field

from twotower_core.errors import InputError
from twotower_features.validation.profile import ExportProfile


class Check(BaseModel):
    table: str
    name: str
    passed: bool
    detail: str
    waivable: bool = True  # By `--accept-changes`.


class Validation(BaseModel):
    checks: list[Check]
    profile: ExportProfile | None = None  # What the next export is compared with; not a backfill.
    suites: dict[str, list[dict[str, Any]]] = Field(default={}, exclude=True)  # Ours, as GX's JSON.

    def raise_if_failed(self) -> None:
        if failed := [check for check in self.checks if not check.passed]:
            lines = "".join(f"\n  {each.table}: {each.name}: {each.detail}" for each in failed)
            remedy = (
                "Export it again, or pass --accept-changes if the change is meant."
                if all(check.waivable for check in failed)
                else "Export it again. --accept-changes does not waive the expectations of a table."
            )
            raise InputError(f"The export looks broken. These checks failed:{lines}\n{remedy}")
