"""Which repository has a signature's Feast features, even once the spec no longer names them."""

import hashlib
import json
from pathlib import Path

from twotower_core.errors import InputError
from twotower_core.runtime.files import write_text
from twotower_core.settings import Settings
from twotower_core.spec import Spec
from twotower_core.spec.signature import EntityInputs

CONFIG = "feature_store.yaml"


def remember_repos(spec: Spec, settings: Settings) -> None:
    """Note in the home where the spec's Feast features are, for the releases trained on them."""
    for table in (spec.items, spec.users):
        if table and table.feast:
            write_text(_note(spec, settings, table), table.feast.repo)


def repo_of(spec: Spec, settings: Settings, inputs: EntityInputs) -> Path:
    """The spec's repository if it names these very features, or else the last that a spec did."""
    table = spec.users if inputs.prefix == "user" else spec.items
    named, note = table and table.feast, _note(spec, settings, inputs)
    if note.exists() and not (table and named and _note(spec, settings, table) == note):
        noted = _folder(spec, note.read_text(encoding="utf-8"))
        if not named or (noted / CONFIG).exists():
            return noted
    if not named:
        raise InputError(f"It reads `{inputs.prefix}s.feast`, which the spec no longer has.")
    return _folder(spec, named.repo)


def _note(spec: Spec, settings: Settings, inputs: EntityInputs) -> Path:
    assert inputs.feast
    content = json.dumps([inputs.feast.key, inputs.feast_columns], sort_keys=True)
    return settings.state(spec) / f"feast-repo-{hashlib.sha256(content.encode()).hexdigest()[:12]}"


def _folder(spec: Spec, repo: str) -> Path:
    return (spec.folder / Path(repo).expanduser()).resolve()
