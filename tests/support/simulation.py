"""Scores with a known true acceptance length."""


def simulated(generator, effects, seeds=3, documents=60, by_seed=0.02, by_document=0.02):
    """Tokens, and each variant's steps `[seeds, documents]`, whose true acceptance length is 2 + its effect."""
    tokens, ease = generator.integers(60, 300, documents), generator.normal(0, 0.05, documents)
    luck, steps = generator.normal(0, 0.02, (seeds, 1)), []
    for effect in effects:
        own = generator.normal(0, by_seed, (seeds, 1)) + generator.normal(0, by_document, documents)
        steps.append(generator.binomial(tokens, (1 + luck + ease + own) / (2 + effect)))
    return tokens, steps
