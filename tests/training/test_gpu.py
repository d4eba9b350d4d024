"""Training on a GPU. Without one, PyTorch's `meta` device checks what it can."""

import shutil

import numpy as np
import polars as pl
import pytest
import torch

from tests.training.evaluation.markets import day
from tests.training.prepared import examples_of, whole_period
from tests.training.searches import DISHES, searches, top_dishes
from twotower_training.batches import build
from twotower_training.evaluation.scoring import outcomes_of
from twotower_training.evaluation.splitting import default_split
from twotower_training.examples.preparation import prepare
from twotower_training.loop import TrainedModel, train
from twotower_training.loss import forward, softmax_loss
from twotower_training.trainer import Trainer

pytestmark = pytest.mark.slow
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no GPU.")


def take_a_step(examples, device):
    """The gradients of the networks and of the table."""
    trainer, plan = Trainer(examples, device), whole_period(examples, 9)
    batch = build(examples, plan, examples.timeline.times[10], np.random.default_rng(0))
    result = forward(trainer.towers.train(), examples, batch)
    networks, rows = trainer.optimizer.gradients(softmax_loss(result.scores, batch), result.table)
    trainer.optimizer.step(networks, result.table_rows, rows, 1)
    return networks, rows


def test_a_step_reads_nothing_back_from_its_device(market):
    gradients = take_a_step(examples_of(market, market.end), "meta")
    assert all(each.is_meta for each in gradients)


@needs_gpu
def test_a_gpu_has_the_gradients_of_a_cpu(market):
    examples = examples_of(market, market.end)
    for gpu, cpu in zip(take_a_step(examples, "cuda"), take_a_step(examples, "cpu"), strict=True):
        assert torch.dist(gpu.cpu(), cpu) < 1e-4 * cpu.norm()


@needs_gpu
@pytest.mark.parametrize("similarity", ["dot", "cosine", "euclidean", "hadamard"])
def test_a_cpu_serves_what_a_gpu_learned(similarity, tmp_path):
    market = searches(model={"similarity": similarity})
    prepare(market, day(3), tmp_path / "examples")
    train(tmp_path / "examples", tmp_path / "out", device="cuda")
    model = TrainedModel.load(tmp_path / "out")
    assert model.record.device == "cuda"
    assert top_dishes(model.final, market, query=pl.Series(DISHES)) == DISHES


@needs_gpu
@pytest.mark.parametrize("resumed_on", ["cuda", "cpu"])
def test_a_gpu_reaches_the_cpus_result_and_either_resumes_its_checkpoint(
    market, trained_model, resumed_on, tmp_path
):
    def keep(checkpoint):
        shutil.copytree(checkpoint, tmp_path / "first")
        raise InterruptedError

    split, examples, out = default_split(market), tmp_path / "examples", tmp_path / "out"
    prepare(market, split, examples)
    with pytest.raises(InterruptedError):
        train(examples, out, device="cuda", on_checkpoint=keep)
    train(examples, out, device=resumed_on, resume_from=tmp_path / "first")

    models = TrainedModel.load(out), trained_model
    np.testing.assert_allclose(*(each.record.curve for each in models), rtol=0.01)
    gpu, cpu = (outcomes_of(market, split, each.scored)["recall@10"].mean() for each in models)
    assert gpu == pytest.approx(cpu, abs=0.02)
