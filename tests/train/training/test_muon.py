import pytest
import torch

from dflash_train.runtime.ranks import ALONE
from dflash_train.training.muon import Muon, assign_owners
from dflash_train.training.newton_schulz import orthogonalising_flops


@pytest.mark.parametrize("shape", [(48, 96), (97, 33)])
def test_muon_is_torchs_within_its_rounding(shape):
    ours = torch.nn.Parameter(torch.ones(shape))
    theirs = torch.nn.Parameter(torch.ones(shape))
    our_muon = Muon([ours], 0.1, ALONE, torch.float32)
    our_muon.param_groups[0]["lr"] = 0.1
    their_muon = torch.optim.Muon([theirs], lr=0.1, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
    for seed in range(3):
        ours.grad = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
        theirs.grad = ours.grad.clone()
        our_muon.step()
        their_muon.step()
    assert (ours - theirs).norm() < 0.02 * (theirs - 1).norm()


def test_muons_work_for_the_27b_drafter_falls_evenly_on_eight_ranks():
    shapes = [(5120, 25600)] + [(17408, 5120)] * 15 + [(4096, 5120), (1024, 5120)] * 10
    assigned = []
    work = []
    for indices in assign_owners(shapes, 8):
        assigned += indices
        work.append(sum(orthogonalising_flops(shapes[index]) for index in indices))
    assert sorted(assigned) == list(range(len(shapes)))
    assert max(work) < 1.1 * sum(work) / 8
