from pathlib import Path
from tempfile import TemporaryDirectory

from twotower_core.release_manifest import Ablation
from twotower_training.batches import BatchPlan
from twotower_training.examples import Examples, prepare


def examples_of(market, split, ablation=None, warm_start=None):
    """Mapped files stay readable after their folder is gone."""
    with TemporaryDirectory() as scratch:
        folder = Path(scratch, "examples")
        prepare(market, split, folder, ablation=ablation or Ablation(), warm_start=warm_start)
        return Examples.load(folder)


def whole_period(examples, period):
    timeline = examples.timeline
    rows = timeline.order[timeline.starts[period] : timeline.starts[period + 1]]
    return BatchPlan(period, rows, rows)
