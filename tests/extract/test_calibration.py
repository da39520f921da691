import torch

from dflash_extract.calibrate.statistics import measure_states


def test_statistics_leave_out_first_tokens_and_sinks():
    states = torch.randn(4, 50, 2, 8, generator=torch.Generator().manual_seed(0)) * 3 + 1
    usual = torch.cat([states[:, 1:7], states[:, 8:]], 1).flatten(0, 1)
    states[:, 0] = 9  # too small to count as a sink
    states[:, 7] = 26_000
    found = measure_states(states, kept_of_each=50)
    assert torch.equal(found.sample, usual.bfloat16())
    torch.testing.assert_close(found.mean, usual.mean(0))
    torch.testing.assert_close(found.std, usual.std(0, correction=0))
