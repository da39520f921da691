"""The recorder against a scheduler that cuts, orders, pads and preempts requests at random."""

import random
from types import SimpleNamespace

import pytest
import torch

from dflash_extract.engines.vllm.rank import Recorder
from dflash_shared.errors import DFlashError

LAYERS, HIDDEN = 3, 4


class Runner:
    """Keeps a step's outputs as vLLM's first or second model runner does. A token's state names its place."""

    def __init__(self, generation=2):
        self.generation = generation

    def execute_model(self, step):
        rows = [state(request, token) for request, tokens in step.rows.items() for token in tokens]
        padding = [torch.full((LAYERS, HIDDEN), torch.nan)] * 3
        *aux, final = torch.stack(rows + padding, dim=1)
        self.execute_model_state = SimpleNamespace(aux_hidden_states=aux, hidden_states=final)
        holder = self if self.generation == 1 else self.execute_model_state
        holder.input_batch = SimpleNamespace(req_ids=list(step.rows))


def state(request, token):
    return 1000 * int(request) + token + torch.arange(LAYERS * HIDDEN).view(LAYERS, HIDDEN) / 16


def step_of(rows):
    """rows: for each request, the range of its tokens. The scheduler lists them in another order than the runner."""
    new = [SimpleNamespace(req_id=name, num_computed_tokens=0) for name in sorted(rows) if rows[name].start == 0]
    continued = [name for name in sorted(rows) if rows[name].start > 0]
    return SimpleNamespace(
        rows=rows,
        scheduled_new_reqs=new,
        scheduled_cached_reqs=SimpleNamespace(
            req_ids=continued, num_computed_tokens=[rows[n].start for n in continued]
        ),
        num_scheduled_tokens={name: len(rows[name]) for name in sorted(rows)},
        total_num_scheduled_tokens=sum(map(len, rows.values())),
    )


@pytest.mark.parametrize("generation", [1, 2])
@pytest.mark.parametrize("seed", range(10))
def test_every_token_lands_in_its_place(seed, generation):
    chance = random.Random(seed)
    runner = Runner(generation)
    buffer = torch.zeros(LAYERS, 200, HIDDEN)
    recorder = Recorder(runner, buffer)
    for batch in range(2):
        lengths = {str(10 * batch + number): chance.randint(1, 30) for number in range(6)}
        recorder.expect(list(lengths), list(lengths.values()))
        computed = dict.fromkeys(lengths, 0)
        while waiting := [name for name in lengths if computed[name] < lengths[name]]:
            rows = {}
            for name in chance.sample(waiting, chance.randint(1, len(waiting))):
                start = 0 if chance.random() < 0.1 else computed[name]  # it was preempted
                computed[name] = min(start + chance.randint(1, 12), lengths[name] + 1)  # or runs its sampled token
                rows[name] = range(start, computed[name])
            runner.execute_model(step_of(rows))
        recorder.finish()
        expected = torch.stack([state(name, token) for name in lengths for token in range(lengths[name])], dim=1)
        assert torch.equal(buffer[:, : expected.shape[1]], expected)


@pytest.mark.parametrize("ranges", [[range(4, 8)], [range(2), range(4, 8)], [range(6)]])
def test_a_skipped_token_is_refused(ranges):
    runner = Runner()
    recorder = Recorder(runner, torch.zeros(LAYERS, 8, HIDDEN))
    recorder.expect(["1"], [8])
    for tokens in ranges:
        runner.execute_model(step_of({"1": tokens}))
    with pytest.raises(DFlashError, match=r"gave states for \d of 8 tokens"):
        recorder.finish()


@pytest.mark.parametrize(
    ("shape", "error"), [((LAYERS + 1, 8, HIDDEN), "each token 3 states"), ((LAYERS, 8, 2), "of size 2")]
)
def test_states_of_another_shape_are_refused(shape, error):
    runner = Runner()
    Recorder(runner, torch.zeros(shape)).expect(["1"], [8])
    with pytest.raises(DFlashError, match=error):
        runner.execute_model(step_of({"1": range(8)}))
