"""The docs say what the code does."""

import re
import shlex
import typing

import pytest
import typer
import yaml

from tests.services import ROOT
from twotower.cli.app import app
from twotower_core.spec import Spec
from twotower_core.spec.section import Section
from twotower_core.spec.tables import Source, Table

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def keys_of(section, prefix="", inherited=()):
    """Each key with its field. The keys that all tables share are listed once, without a prefix."""
    for name, field in section.model_fields.items():
        if name in inherited:
            continue
        key = prefix + (field.alias or name)
        if field.description:
            yield key, field
        for kind in (field.annotation, *typing.get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, Section):
                base = Table if issubclass(kind, Table) else Source
                shared = base.model_fields if issubclass(kind, Source) else ()
                yield from keys_of(kind, f"{key}.", shared)


def test_the_spec_reference_has_every_key_with_its_default():
    def shown(field):
        if field.is_required():
            return "required"
        value = field.get_default(call_default_factory=True)
        return "" if value in (None, (), {}) else str(value).lower()

    rows = re.findall(
        r"^\| `([\w.]+)` \|(.*?)\|", (ROOT / "docs/spec.md").read_text(), re.MULTILINE
    )
    expected = {key: shown(field) for section in (Spec, Table) for key, field in keys_of(section)}
    assert {key: default.strip(" `").lower() for key, default in rows} == expected


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_commands_exist(page):
    text = page.read_text()
    for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", text):
        assert (page.parent / target).exists(), target

    code = "\n".join(re.findall(r"`(twotower [^`]*)`", text) + blocks(page, "(?:sh|bash|console)"))
    commands = typer.main.get_command(app).commands
    for name, rest in re.findall(r"(?:^|\$ )twotower ([a-z]+)([^\n#|]*)", code, re.MULTILINE):
        known = {option for parameter in commands[name].params for option in parameter.opts}
        assert set(re.findall(r" (--[a-z-]+)", rest)) <= known, f"twotower {name}{rest}"


def test_the_readmes_spec_is_valid():
    (spec,) = blocks("README.md", "yaml")
    assert Spec.parse(yaml.safe_load(spec), ROOT).items.radius_km


@pytest.mark.slow
def test_the_readmes_commands_take_files_to_a_feed(simulation, tmp_path, monkeypatch, cli):
    simulation.write(tmp_path, "csv").unlink()
    (tmp_path / "events.csv").rename(tmp_path / "orders.csv")
    (tmp_path / "items.csv").rename(tmp_path / "stores.csv")
    monkeypatch.chdir(tmp_path)

    lines = [line for block in blocks("README.md", "sh") for line in block.splitlines()]
    commands = [
        shlex.split(line, comments=True)[1:] for line in lines if line.startswith("twotower")
    ]
    assert [command[0] for command in commands] == ["init", "run", "serve", "up"]
    assert cli(*commands[0])[0] == 0
    assert cli(*commands[1], "--local")[0] == 0
    assert "u001" in simulation.events["customer_id"]
    assert cli("recommend", "spec.yaml", "--user", "u001")[1].count("\n") > 5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("page", "result"),
    [
        ("operations", "feed['release'] == '1' and items.shape[1] == queries.shape[1]"),
        ("api", "feed['release'] == '1' and 'item_id' in feeds"),
        ("embeddings", "rows['release'] == ['1']"),
        ("explorer", "spec_path.exists()"),
    ],
)
def test_the_python_in_the_docs_runs(own_home, monkeypatch, page, result):
    import mlflow

    monkeypatch.chdir(own_home.path.parent)
    names = {}
    try:
        for block in blocks(f"docs/{page}.md", "python"):
            exec(block, names)
    finally:
        mlflow.set_tracking_uri(None)
    assert eval(result, names)
