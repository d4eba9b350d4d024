"""The stored expectation suites: a Great Expectations project in the state folder.

Each suite holds our expectations, which an accepted export rewrites, and any that the user added.
"""

import hashlib
import json
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from twotower_core.errors import InputError
from twotower_core.runtime.storage import Storage

if TYPE_CHECKING:
    from great_expectations.expectations.expectation import Expectation

TABLES = ("events", "items", "users")
CHANGES = "changes"  # The suite of the measures, which has no table.
_MARK, _PROJECT = "twotower", "gx"

Entry = dict[str, Any]  # An expectation as a suite's file holds it.


@dataclass(frozen=True)
class AddedExpectation:
    table: str
    expectation: Expectation
    parameters: dict[str, Any]  # Its suite's.
    place: str  # For messages.


def entry_of(expectation: Expectation) -> Entry:
    """One of our expectations, marked with its digest. An edited copy is thus the user's own."""
    digest = _digest(expectation)
    entry: Entry = expectation.configuration.to_json_dict()
    return entry | {"id": str(uuid.UUID(digest)), "meta": {_MARK: digest}}


@dataclass(frozen=True)
class SuiteStore:
    state: Storage

    def added(self) -> list[AddedExpectation]:
        """The user's expectations. Raises `InputError` if any could not be run."""
        added = []
        for file in sorted(each for each in self._folder.names() if each.endswith(".json")):
            suite, name = self._read(file), file.removesuffix(".json")
            for _, expectation, place in _theirs(self._folder.locate(file), suite):
                if name not in TABLES:
                    raise InputError(
                        f"{place} would never be run. Move it to the suite of its table: "
                        f"{', '.join(f'`{table}`' for table in TABLES)}."
                    )
                parameters = suite.get("suite_parameters") or {}
                added.append(AddedExpectation(name, expectation, parameters, place))
        return added

    def rewrite(self, ours: Mapping[str, list[Entry]]) -> None:
        """Replace our expectations in each suite, and leave the rest of it as it is."""
        if not self.state.exists(_PROJECT):
            _create_project(self.state / _PROJECT)
        for name, entries in ours.items():
            file = f"{name}.json"
            stored = self._read(file) if self._folder.exists(file) else {"expectations": []}
            theirs = [entry for entry, _, _ in _theirs(self._folder.locate(file), stored)]
            taken = {entry.get("id") for entry in theirs}
            entries = [
                each | {"id": str(uuid.uuid4())} if each["id"] in taken else each
                for each in entries
            ]
            blank = {"name": name, "id": str(uuid.uuid4()), "meta": {}}
            suite = blank | stored | {"expectations": [*entries, *theirs]}
            if suite != stored:
                content = json.dumps(suite, indent=2, sort_keys=True) + "\n"
                self._folder.write(file, content.encode())

    @property
    def _folder(self) -> Storage:
        return self.state / _PROJECT / "expectations"

    def _read(self, name: str) -> dict[str, Any]:
        file = self._folder.locate(name)
        try:
            suite = json.loads(self._folder.read(name))
        except ValueError as error:
            raise InputError(f"{file} is not valid JSON: {error}. Correct it.") from None
        if not (isinstance(suite, dict) and isinstance(suite.get("expectations"), list)):
            raise InputError(
                f"{file} is not an expectation suite: it needs a list, `expectations`."
            )
        return suite


def _theirs(file: str, suite: dict[str, Any]) -> Iterator[tuple[Entry, Expectation, str]]:
    """The user's entries, each built and with its place. GX's own loader skips a broken one."""
    from great_expectations.expectations.expectation_configuration import ExpectationConfiguration

    for number, entry in enumerate(suite["expectations"], 1):
        place = f"Expectation {number} of {file}"
        try:
            expectation = ExpectationConfiguration(**{"kwargs": {}, **entry}).to_domain_obj()
        except Exception as error:  # Each part of an entry has its own kind of error.
            problem = " ".join(str(error).split())
            raise InputError(f"{place} is not valid: {problem}. Correct or remove it.") from None
        if (expectation.meta or {}).get(_MARK) != _digest(expectation):
            yield entry, expectation, place


def _digest(expectation: Expectation) -> str:
    entry = expectation.configuration.to_json_dict()
    content = json.dumps([entry["type"], entry["kwargs"]], sort_keys=True)
    return hashlib.sha256(content.encode()).hexdigest()[:32]


def _create_project(folder: Storage) -> None:
    """Make a project that sends no analytics and builds no Data Docs, whoever opens it."""
    import great_expectations as gx

    with TemporaryDirectory(prefix="twotower-") as scratch:
        (draft := Path(scratch, _PROJECT)).mkdir()
        context = gx.get_context(mode="file", context_root_dir=draft)
        context.variables.data_docs_sites = {}
        context.variables.analytics_enabled = False
        context.variables.save()
        folder.put_folder(draft)
