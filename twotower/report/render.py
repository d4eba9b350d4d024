"""A run's report: one HTML file with no script, which loads nothing."""

from datetime import UTC
from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined

from twotower.pipeline.run_record import RunRecord
from twotower.report import charts
from twotower_core.arrays import Floats
from twotower_core.data.catalogue import Catalogue
from twotower_serving.registry.versions import CHALLENGER, CHAMPION
from twotower_training.evaluation import results

_THEME = files("twotower_serving") / "explorer" / "static" / "theme.css"
_COLOURS = {
    CHALLENGER: "blue",
    CHAMPION: "violet",
    results.similarity_alone(CHALLENGER): "green",
    results.similarity_alone(CHAMPION): "pink",
    results.REORDER: "amber",
    results.ITEM_KNN: "teal",
    results.POPULAR: "grey",
    results.PER_SHELF: "olive",
    "training": "blue",
    "validation": "green",
}


def render_report(record: RunRecord, catalogue: Catalogue, vectors: Floats) -> str:
    """The report's HTML, less the steps not reached. `vectors` has a row for each item."""
    pages = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.globals |= {"WIDTH": charts.WIDTH, "HEIGHT": charts.HEIGHT, "colours": _COLOURS}
    pages.filters |= {
        "grouped": "{:,}".format,
        "figure": "{:.3f}".format,
        "share": "{:.1%}".format,
        "short": charts.short,
        "utc": lambda time: f"{time.astimezone(UTC):%Y-%m-%d %H:%M} UTC",
    }
    curve = record.training.curve if record.training else []
    losses = {
        "training": {point.examples: point.loss for point in curve},
        "validation": {point.examples: point.validation for point in curve},
    }
    recall = record.evaluation.curves if record.evaluation else {}
    return pages.get_template("report.html").render(
        run=record,
        theme=_THEME.read_text("utf-8"),
        model=CHALLENGER,
        rivals=(CHAMPION, *results.RULES),
        shown=results.SHOWN,
        recall=charts.line_chart(recall, _COLOURS, logarithmic=True),
        loss=charts.line_chart(losses, _COLOURS),
        embedding_plot=charts.embedding_plot(catalogue, vectors),
        items=len(catalogue),
    )
