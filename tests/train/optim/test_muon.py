import pytest
import torch

from dflash_train.data.batches import Batches
from dflash_train.optim.muon import Muon, assign_owners, orthogonalising_flops
from dflash_train.runtime.ranks import ALONE
from dflash_train.settings import TrainSettings
from dflash_train.training.step import Trainer
from support.helpers import resolved


@pytest.mark.parametrize(("shape", "momentum"), [((48, 96), 0.95), ((97, 33), 0.5)])
def test_muon_is_torchs_within_its_rounding(shape, momentum):
    ours = torch.nn.Parameter(torch.ones(shape))
    theirs = torch.nn.Parameter(torch.ones(shape))
    settings = TrainSettings(store="s", out="o", weight_decay=0.1, muon_momentum=momentum, muon_ns_steps=5)
    our_muon = Muon([ours], settings, ALONE, torch.float32)
    our_muon.param_groups[0]["lr"] = 0.1
    their_muon = torch.optim.Muon([theirs], lr=0.1, weight_decay=0.1, momentum=momentum, adjust_lr_fn="match_rms_adamw")
    for seed in range(3):
        ours.grad = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
        theirs.grad = ours.grad.clone()
        our_muon.step()
        their_muon.step()
    assert (ours - theirs).norm() < 0.02 * (theirs - 1).norm()


@pytest.mark.parametrize("ns_steps", [3, 5])
def test_muons_work_for_the_27b_drafter_falls_evenly_on_eight_ranks(ns_steps):
    shapes = [(5120, 25600)] + [(17408, 5120)] * 15 + [(4096, 5120), (1024, 5120)] * 10
    assigned = []
    work = []
    for indices in assign_owners(shapes, 8, ns_steps):
        assigned += indices
        work.append(sum(orthogonalising_flops(shapes[index], ns_steps) for index in indices))
    assert sorted(assigned) == list(range(len(shapes)))
    assert max(work) < 1.1 * sum(work) / 8


def test_the_momentum_setting_acts_from_the_second_step(store):
    def weights_after_each_step(momentum):
        settings = resolved(store, optimizer="muon", muon_momentum=momentum, warmup=0)
        trainer = Trainer(store, settings, torch.device("cpu"))
        batches = Batches(store, settings)
        for step in (1, 2):
            trainer.step(step, batches(step))
            yield trainer.drafter.fc.weight.detach().clone()

    pairs = zip(weights_after_each_step(0.95), weights_after_each_step(0.0), strict=True)
    first, second = [(usual - without).norm() for usual, without in pairs]
    assert second > 100 * first  # a first update has the gradient's direction, whatever the momentum
