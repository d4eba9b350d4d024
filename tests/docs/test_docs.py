"""The docs say what the code does."""

import re
import shlex
import textwrap
import typing

import pytest
import typer
import yaml

from tests.services import ROOT
from twotower.cli.app import app
from twotower_core.spec import Spec
from twotower_core.spec.tables import Source, Table
from twotower_core.strict import StrictModel

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]

# What holds after a page's Python blocks have run, in order.
PYTHON_RESULTS = {
    "api": "feed['release'] == '1' and 'item_id' in feeds",
    "deployment": "any(name.endswith('_retrain') for name in globals())",
    "features": "rows['release'] == ['1'] and items.shape[1] == queries.shape[1]",
    "getting-started": "spec_path.exists()",
}


def blocks(page, language):
    found = re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    return [textwrap.dedent(block) for block in found]


def anchors_of(page):
    """The anchors that GitHub gives the page's headings."""
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def keys_of(section, prefix="", inherited=()):
    """Each key with its field. The keys that all tables share are listed once, without a prefix."""
    for name, field in section.model_fields.items():
        if name in inherited:
            continue
        key = prefix + (field.alias or name)
        if field.description:
            yield key, field
        for kind in (field.annotation, *typing.get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, StrictModel):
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
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"


def test_the_readme_links_to_every_page():
    linked = set(re.findall(r"\]\(docs/([\w-]+\.md)\)", (ROOT / "README.md").read_text()))
    assert linked == {page.name for page in (ROOT / "docs").glob("*.md")}


def test_the_map_of_the_code_names_real_paths():
    section = (ROOT / "docs/architecture.md").read_text().split("## Where the code is")[1]
    rows = re.findall(
        r"^\| (?:`(\S+)` )?\|.*\| (`.*`) \|$", section.split("\n## ")[0], re.MULTILINE
    )
    assert rows
    package = None
    for first_cell, paths in rows:
        package = first_cell or package
        for path in re.findall(r"`(.*?)`", paths):
            assert (ROOT / package / path).exists(), package + path


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_and_their_options_exist(page):
    text = page.read_text()
    code = "\n".join(re.findall(r"`(twotower [^`]*)`", text) + blocks(page, "(?:sh|bash|console)"))
    commands = typer.main.get_command(app).commands
    for name, rest in re.findall(r"(?:^|\$ )twotower ([a-z][a-z-]*)([^\n#|]*)", code, re.MULTILINE):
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


def test_every_page_with_python_is_run():
    with_python = {page.stem for page in PAGES if blocks(page, "python")}
    # tests/training/test_loop.py trains with the one block of method.md.
    assert with_python == {*PYTHON_RESULTS, "method"}
    assert len(blocks("docs/method.md", "python")) == 1


@pytest.mark.slow
@pytest.mark.parametrize("page", PYTHON_RESULTS)
def test_the_python_in_the_docs_runs(own_home, monkeypatch, tmp_path, page):
    import mlflow

    monkeypatch.chdir(own_home.path.parent)
    monkeypatch.setenv("AIRFLOW_HOME", str(tmp_path / "airflow"))
    monkeypatch.setenv("TWOTOWER_SPECS", str(own_home.path))
    names = {}
    try:
        for block in blocks(f"docs/{page}.md", "python"):
            exec(block, names)
    finally:
        mlflow.set_tracking_uri(None)
    assert eval(PYTHON_RESULTS[page], names)
