"""Two processes, joined through a file and over loopback only."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest

from twotower_core.spec.learning import Training
from twotower_training.evaluation.scoring import evaluate
from twotower_training.evaluation.splitting import default_split
from twotower_training.examples.preparation import prepare
from twotower_training.loop import TrainedModel

WORKER = """
import shutil, sys
from datetime import timedelta
from pathlib import Path
from torch import distributed
from twotower_training.loop import train

folder, rank = Path(sys.argv[1]), int(sys.argv[2])
distributed.init_process_group(
    "gloo", (folder / "meeting").as_uri(), timedelta(minutes=5), world_size=2, rank=rank
)
keep = lambda checkpoint: shutil.copy(checkpoint / "state.safetensors", folder / f"state {rank}")
train(folder / "examples", folder / "out", on_checkpoint=keep)
distributed.destroy_process_group()
"""


@pytest.mark.slow
def test_two_workers_stay_in_step_and_reach_the_recall_of_one(market, trained_model, tmp_path):
    split = default_split(market)
    spec = market.spec.model_copy(update={"training": Training(workers=2)})
    prepare(replace(market, spec=spec), split, tmp_path / "examples")
    loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    processes = [
        subprocess.Popen([sys.executable, "-c", WORKER, tmp_path, rank], env=loopback)
        for rank in "01"
    ]
    try:
        assert [process.wait(600) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()

    assert (tmp_path / "state 0").read_bytes() == (tmp_path / "state 1").read_bytes()
    releases = {"one": trained_model.scored, "two": TrainedModel.load(tmp_path / "out").scored}
    outcomes = evaluate(market, split, releases).outcomes
    one, two = (outcomes[name]["recall@10"].mean() for name in releases)
    assert two == pytest.approx(one, abs=0.03)
