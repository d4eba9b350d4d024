"""Which repository has a signature's Feast features, even once the spec no longer names them."""

import hashlib
import json
from pathlib import Path

from twotower_core.errors import InputError
from twotower_core.settings import Settings
from twotower_core.spec import Spec
from twotower_core.spec.signature import EntityInputs

CONFIG = "feature_store.yaml"


def remember_repos(spec: Spec, settings: Settings) -> None:
    """Note where the spec's Feast features are, for the releases trained on them."""
    for table in (spec.items, spec.users):
        if table and table.feast:
            settings.state(spec).write(_note(table), table.feast.repo.encode())


def repo_of(spec: Spec, settings: Settings, inputs: EntityInputs) -> Path:
    """The spec's repository if it names these very features, or else the last that a spec did."""
    table = spec.users if inputs.prefix == "user" else spec.items
    named, note = table and table.feast, _note(inputs)
    is_the_specs = table and named and _note(table) == note
    if not is_the_specs and (repo := settings.state(spec).read_if_exists(note)) is not None:
        noted = _folder(spec, repo.decode())
        if not named or (noted / CONFIG).exists():
            return noted
    if not named:
        raise InputError(f"It reads `{inputs.prefix}s.feast`, which the spec no longer has.")
    return _folder(spec, named.repo)


def _note(inputs: EntityInputs) -> str:
    assert inputs.feast
    content = json.dumps([inputs.feast.key, inputs.feast_columns], sort_keys=True)
    return f"feast-repo-{hashlib.sha256(content.encode()).hexdigest()[:12]}"


def _folder(spec: Spec, repo: str) -> Path:
    return (spec.folder / Path(repo).expanduser()).resolve()
