from datetime import timedelta

import numpy as np
import polars as pl
import pytest
from playwright.sync_api import expect

from tests.conftest import END
from tests.pages import MARKUP, background, overflows
from twotower import Project
from twotower.pipeline.run_record import RunRecord
from twotower.report import charts
from twotower.report.render import render_report
from twotower_core.data.catalogue import Catalogue
from twotower_core.data.dataset import ITEMS, conform

RECALL = {"challenger": 0.612, "champion": 0.587, "reorder": 0.534}


def catalogue_of(count, **columns):
    items = pl.select(id=pl.int_range(count), **columns)
    features = {name: "category" for name in columns if name.startswith("item.")}
    return Catalogue.of(conform(items, ITEMS, features), "UTC")


def refused_run(**changes):
    metrics = {
        name: {
            f"recall@{k}": {"mean": mean, "low": mean - 0.02, "high": mean + 0.02}
            for k in (10, 100)
        }
        for name, mean in RECALL.items()
    }
    part = {"sessions": 1234, "users": 56, "metrics": metrics}
    business = {"value_captured": None, "coverage": 0.4, "mean_km": None}
    content = {
        "name": "eats",
        "id": MARKUP,
        "pipeline": "retrain",
        "started": END,
        "version": "4",
        "champion": "3",
        "compared": True,
        "data": {
            "events": 98765,
            "users": 56,
            "items": 7,
            "first_event": END - timedelta(days=9),
            "last_event": END,
            "set_aside": {MARKUP: 3},
            "out_of_reach": 0.13,
            "warnings": [MARKUP],
        },
        "training": {
            "curve": [(100, 3.0, 2.9), (200, 2.0, float("nan"))],
            "cpu_seconds": 1,
            "examples": 200,
            "device": "cpu",
        },
        "evaluation": {
            "since": END,
            "confidence": 0.95,
            "overall": part,
            "slices": {"repeat": part},
            "areas": {MARKUP: part},
            "business": dict.fromkeys(RECALL, business),
            "curves": {name: {1: 0.1, 10: mean, 500: 1} for name, mean in RECALL.items()},
        },
        "verdict": {
            "outcome": "refuse",
            "headline": "Version 4 is refused.",
            "findings": [{"name": "areas", "passed": False, "detail": MARKUP}],
        },
        "seconds": {"validate": 1.25, "train": 20},
    }
    return RunRecord.model_validate(content | changes)


def test_a_line_runs_from_corner_to_corner_between_round_numbers():
    chart = charts.line_chart({"loss": {0: 3.0, 500: float("nan"), 1000: 2.0}}, {"loss": "blue"})
    assert [(dot.x, dot.y) for dot in chart.series[0].dots] == [(0, 0), (360, 200)]
    assert list(chart.y_ticks.values()) == ["2", "2.2", "2.4", "2.6", "2.8", "3"]
    assert list(chart.x_ticks.values()) == ["0", "200", "400", "600", "800", "1k"]


def test_the_map_is_coloured_by_the_category_that_the_vectors_follow():
    row = pl.int_range(60)
    catalogue = catalogue_of(60, **{"item.noise": row % 2, "item.cuisine": row % 3})
    vectors = np.eye(3)[catalogue.items["item.cuisine"].cast(int)]
    drawn = charts.embedding_plot(catalogue, vectors)
    assert drawn.feature == "cuisine"
    assert [len({(dot.x, dot.y) for dot in each.dots}) for each in drawn.series] == [1, 1, 1]


def test_its_size_does_not_grow_with_the_catalogue():
    vectors = np.random.default_rng(0).normal(size=(50_000, 8))
    small, large = (
        render_report(refused_run(), catalogue_of(count), vectors[:count])
        for count in (2000, 50_000)
    )
    assert len(large) < 1.05 * len(small) < 200_000


def test_one_item_and_no_finished_step_still_make_a_page():
    record = RunRecord(name="eats", id="first", pipeline="retrain", started=END)
    page = render_report(record, catalogue_of(1), np.zeros((1, 4)))
    assert 'id="embeddings"' in page and 'id="recall"' not in page and '"nan"' not in page


@pytest.mark.slow
def test_a_refusal_shows_its_figures_and_keeps_text_as_text(watched, tmp_path):
    catalogue = catalogue_of(7, label=pl.lit(MARKUP), **{"item.cuisine": pl.lit(MARKUP)})
    report = tmp_path / "report.html"
    report.write_text(render_report(refused_run(), catalogue, np.eye(7)), "utf-8")
    watched.goto(report.as_uri())

    expect(watched.locator("#verdict .failed")).to_contain_text(MARKUP)
    expect(watched.locator("#recall .ranking b")).to_have_text(["0.612", "0.587", "0.534"] * 2)
    expect(watched.locator("#recall polyline")).to_have_count(3)
    expect(watched.locator("#embeddings title")).to_have_text([MARKUP] * 7)
    expect(watched.locator("#data dd")).to_have_text(["98,765", "56", "7", "3", "13.0%"])
    assert watched.locator("img, script").count() == 0


@pytest.mark.slow
def test_a_real_runs_report_is_whole_and_fits_a_phone(watched, live):
    watched.set_viewport_size({"width": 360, "height": 700})
    watched.goto(Project(live.path).report().as_uri())
    sections = watched.locator("section").evaluate_all("all => all.map(each => each.id).join(' ')")
    assert sections == "verdict recall business slices learning steps embeddings data"
    expect(watched.locator("#data summary")).to_contain_text("checks passed")
    assert not overflows(watched)
    assert background(watched, "dark") < 50 and background(watched, "light") > 200
