"""Commands that answer requests."""

from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

import twotower
from twotower.cli import terminal
from twotower.cli.options import VERSION_HELP, Json, SpecPath
from twotower_core.errors import InputError
from twotower_core.privacy import LOOPBACK

if TYPE_CHECKING:
    from twotower_serving.retrieval.responses import Feed

Alias = Annotated[str, typer.Option(help="The MLflow alias of the release.")]
Search = Annotated[
    Literal["milvus", "memory"] | None,
    typer.Option(help="Where candidates come from.", show_default="the spec's, or milvus"),
]


def _port(of: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(min=1, max=65535, help=f"The port of {of}.")
    return option


def recommend(
    spec: SpecPath,
    user: Annotated[str | None, typer.Option(help="The user's id.")] = None,
    lat: Annotated[float | None, typer.Option(help="Where the user is.")] = None,
    lon: Annotated[float | None, typer.Option(help="Where the user is.")] = None,
    time: Annotated[str | None, typer.Option(help="An ISO time.", show_default="now")] = None,
    k: Annotated[int, typer.Option("-k", "--k", min=1, help="How many items.")] = 10,
    query: Annotated[str | None, typer.Option(help="Search text.")] = None,
    group: Annotated[str | None, typer.Option(help="The shelf to rank.")] = None,
    only_new: Annotated[bool, typer.Option("--only-new", help="No past items.")] = False,
    requests: Annotated[Path | None, typer.Option(help="A table of requests, for a batch.")] = None,
    out: Annotated[Path | None, typer.Option(help="The batch's .parquet or .csv file.")] = None,
    alias: Alias = "champion",
    json: Json = False,
) -> None:
    """Show one feed, or write a batch of them to a file."""
    if (user is None) == (requests is None) or (requests is None) != (out is None):
        raise InputError("Give either --user, or both --requests and --out.")
    fields = {"lat": lat, "lon": lon, "time": time, "query": query, "group": group}
    project = twotower.Project(spec)
    if requests and out:
        if given := [name for name, value in fields.items() if value is not None]:
            raise InputError(f"In a batch, `{given[0]}` is a column of the requests' file.")
        from twotower.cli.batch_files import recommend_to_file

        count = recommend_to_file(project, requests, out, k, only_new=only_new, alias=alias)
        terminal.err.print(f"Wrote the feeds of {count:,} requests to {out}")
        return

    options = {"user_id": user, "k": k, "only_new": only_new, "explain": not json}
    request = twotower.RecommendRequest.parse(fields | options)
    with project.open(alias, "memory") as live:  # The same feed, without starting Milvus.
        feed = live.recommend(request)
    if json:
        print(dumps(feed))
    else:
        show_feed(feed)


def embed(
    spec: SpecPath,
    requests: Annotated[Path, typer.Option(help="A table of requests, each with a time.")],
    out: Annotated[Path, typer.Option(help="The .parquet file to write.")],
    version: Annotated[str, typer.Option(help=VERSION_HELP)] = "champion",
) -> None:
    """Write the vector of each past request, from what the tables had before its time."""
    from twotower.cli.batch_files import embed_to_file

    count, learned = embed_to_file(twotower.Project(spec), requests, out, version)
    terminal.err.print(f"Wrote the vectors of {count:,} requests to {out}")
    if learned:
        terminal.err.print(
            f"The release has learned from the time of {learned:,} of them, which have `learned` "
            "set. A model that is trained on those will trust the vectors too much.",
            style="yellow",
        )


def serve(
    spec: SpecPath,
    port: Annotated[int, _port("the API")] = 8000,
    host: Annotated[str, typer.Option(help="Beyond loopback, set TWOTOWER_API_KEY.")] = LOOPBACK,
    workers: Annotated[int, typer.Option(min=1, help="How many processes answer.")] = 1,
    search: Search = None,
    alias: Alias = "champion",
) -> None:
    """Serve the HTTP API and the explorer page."""
    from twotower_serving.api import server
    from twotower_serving.registry.versions import wait_briefly_for_mlflow

    wait_briefly_for_mlflow()
    twotower.Project(spec)  # It moves what the home has to a storage that has been set since.
    server.serve(spec, host=host, port=port, search=search, alias=alias, workers=workers)


def up(
    specs: Annotated[list[Path], typer.Argument(metavar="SPEC...", help="The spec files.")],
    port: Annotated[int, _port("the first spec's API; the others follow it")] = 8000,
    airflow_port: Annotated[int, _port("Airflow")] = 8080,
    mlflow_port: Annotated[int, _port("MLflow")] = 5000,
) -> None:
    """Run Airflow, MLflow, Milvus and the API together, until Ctrl-C."""
    from twotower.local.up import up

    up(specs, port=port, airflow_port=airflow_port, mlflow_port=mlflow_port)


def show_feed(feed: Feed) -> None:
    """Print a feed that was asked for with `explain`."""
    if not feed["items"]:
        terminal.out.print("Nothing is in reach at that place and time.")
        return
    terminal.table(
        ("", "id", "item", "km", "score", ""),
        (
            (
                str(place),
                item["id"],
                item["label"] or "",
                "" if item["distance_km"] is None else f"{item['distance_km']:.1f}",
                f"{item['score']:.2f}",
                "had before" if item["parts"]["repeat"] else "",
            )
            for place, item in enumerate(feed["items"], 1)
        ),
        right=(0, 3, 4),
    )
