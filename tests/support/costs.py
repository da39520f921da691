"""Costs files with figures that a test chooses."""

from dflash_train.evaluation.speed_up import Costs, Result, Shape


def shape(weights):
    return Shape(kind="dflash", num_draft_layers=1, draft_vocab=264, weights=weights)


def made_costs(target, step_costs, prefill_share=0.0, digest=None):
    """step_costs: by the drafter's shape, the number of speculative tokens and the concurrency."""
    results = [
        Result(
            method="dflash",
            speculative_tokens=tokens,
            concurrency=concurrency,
            tokens_per_second=100,
            speed_up=2 / cost,
            interval=(1.9 / cost, 2.1 / cost),
            acceptance_length=2,
            prompts=4,
            different_outputs=0,
            step_cost=cost,
            shape=drafter,
        )
        for (drafter, tokens, concurrency), cost in step_costs.items()
    ]
    return Costs(
        engine="llama.cpp",
        engine_version="1",
        model="<b>target</b>",
        machine="a CPU",
        target_shape=target.shape,
        target_weights=100_000,
        drafter_digest=digest,
        prompt_tokens=10,
        answer_tokens=40,
        prefill_share={row.concurrency: prefill_share for row in results},
        results=results,
    )


def write_costs(file, *arguments, **keywords):
    file.write_text(made_costs(*arguments, **keywords).model_dump_json())
    return file
