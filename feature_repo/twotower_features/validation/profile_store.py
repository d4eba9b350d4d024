"""The profiles of accepted exports: one for each way of reading the tables that is in use."""

from contextlib import suppress
from dataclasses import dataclass

from pydantic import TypeAdapter, ValidationError

from twotower_core.errors import InputError
from twotower_core.settings import Settings
from twotower_core.spec import Spec
from twotower_features.locks import hold
from twotower_features.validation.profile import ExportProfile

_FILE, _FILE_OF_0_1 = "profiles.json", "profile.json"
_PROFILES = TypeAdapter(list[ExportProfile])


@dataclass(frozen=True)
class ProfileStore:
    """The profiles are kept in the order of acceptance, so that no clock decides the last."""

    spec: Spec
    settings: Settings

    def baselines(self, tables_key: str) -> list[ExportProfile]:
        """The key's own profile if it has one, and then the last accepted if that is another."""
        profiles = self._read()
        return [each for each in profiles[:-1] if each.tables_key == tables_key] + profiles[-1:]

    def accept(self, profile: ExportProfile) -> None:
        """Store a profile, and drop the stale ones.

        One is stale if its key was not accepted since this key last was, or if it dates from
        before a change that was accepted.
        """
        with hold(self.spec, self.settings, "profiles"):
            earlier = []
            with suppress(InputError):
                earlier = self._read()
            keys = [each.tables_key for each in earlier]
            if profile.tables_key in keys:
                earlier = earlier[keys.index(profile.tables_key) + 1 :]
            if profile.waived:  # Only the other readings of the same export stay.
                earlier = [e for e in earlier if e.waived and e.changed_at == profile.changed_at]
            kept = [each for each in earlier if each.tables_key]
            state = self.settings.state(self.spec)
            state.write(_FILE, _PROFILES.dump_json([*kept, profile]))
            state.remove([_FILE_OF_0_1])

    def _read(self) -> list[ExportProfile]:
        state = self.settings.state(self.spec)
        content = state.read_if_exists(_FILE)
        try:
            if content is not None:
                return _PROFILES.validate_json(content)
            old = state.read_if_exists(_FILE_OF_0_1)
            return [] if old is None else [ExportProfile.model_validate_json(old)]
        except ValidationError:
            file = state.locate(_FILE_OF_0_1 if content is None else _FILE)
            raise InputError(
                f"{file} is damaged, so the export cannot be compared "
                "with the last. Run once with --accept-changes."
            ) from None
