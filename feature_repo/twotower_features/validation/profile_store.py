"""The profiles of accepted exports: one for each way of reading the tables that is in use."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from twotower_core.errors import InputError
from twotower_core.runtime.files import remove, write_text
from twotower_core.runtime.locks import lock
from twotower_features.validation.profile import ExportProfile

_FILE, _FILE_OF_0_1 = "profiles.json", "profile.json"
_PROFILES = TypeAdapter(list[ExportProfile])


@dataclass(frozen=True)
class ProfileStore:
    """The profiles are kept in the order of acceptance, so that no clock decides the last."""

    folder: Path

    def baselines(self, tables_key: str) -> list[ExportProfile]:
        """The key's own profile if it has one, and then the last accepted if that is another."""
        profiles = self._read()
        return [each for each in profiles[:-1] if each.tables_key == tables_key] + profiles[-1:]

    def accept(self, profile: ExportProfile) -> None:
        """Store a profile, and drop the stale ones.

        One is stale if its key was not accepted since this key last was, or if it dates from
        before a change that was accepted.
        """
        with lock(self.folder / "profiles.lock"):
            earlier = []
            with suppress(InputError):
                earlier = self._read()
            keys = [each.tables_key for each in earlier]
            if profile.tables_key in keys:
                earlier = earlier[keys.index(profile.tables_key) + 1 :]
            if profile.waived:  # Only the other readings of the same export stay.
                earlier = [e for e in earlier if e.waived and e.changed_at == profile.changed_at]
            kept = [each for each in earlier if each.tables_key]
            write_text(self.folder / _FILE, _PROFILES.dump_json([*kept, profile]).decode())
            remove(self.folder / _FILE_OF_0_1)

    def _read(self) -> list[ExportProfile]:
        file, old = self.folder / _FILE, self.folder / _FILE_OF_0_1
        try:
            if file.exists():
                return _PROFILES.validate_json(file.read_bytes())
            return [ExportProfile.model_validate_json(old.read_bytes())] if old.exists() else []
        except ValidationError:
            raise InputError(
                f"{file if file.exists() else old} is damaged, so the export cannot be compared "
                "with the last. Run once with --accept-changes."
            ) from None
