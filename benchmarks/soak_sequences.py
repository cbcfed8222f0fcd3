"""Steps many sequences of a small decoder from several threads, checks every step against float64, and watches memory.

python -m benchmarks.soak_sequences [--device cuda] [--steps 100000]
"""

import argparse
import functools
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import stoker
from benchmarks.soak import HOST_GROWTH_ALLOWED, MIB, used_memory
from tests.support.decoders import POSITIONS, WORDS, decoder, expected_logits, step_inputs

THREADS, OPEN_IN_EACH, ROUNDS = 4, 4, 10


def story(sequence, random):
    """Yields, for each step of a new text, whether its logits were right. Now and then a step fails first."""
    ids = random.integers(0, WORDS, (1, random.integers(2, POSITIONS)))
    expected, past = expected_logits(ids), 0
    while past < ids.shape[1]:
        stop = past + (1 if past else random.integers(1, ids.shape[1]))
        if random.random() < 0.01:
            try:
                sequence.run(step_inputs(sequence, [WORDS], past))
                yield False
            except stoker.RunError:
                pass
        logits = sequence.run(step_inputs(sequence, ids[:, past:stop], past))["logits"]
        yield np.abs(logits - expected[:, past:stop]).max() < 1e-3
        past = stop


def work(engine, steps, seed):
    """The right steps and the texts begun. Half of the texts reset a sequence, and the others make a new one."""
    random, sequences, stories = np.random.default_rng(seed), {}, {}
    right = texts = 0
    for slot in random.integers(0, OPEN_IN_EACH, steps).tolist():
        while (is_right := next(stories.get(slot, iter(())), None)) is None:
            if slot in sequences and random.random() < 0.5:
                sequences[slot].reset()
            else:
                sequences[slot] = engine.create_sequence()
            stories[slot], texts = story(sequences[slot], random), texts + 1
        right += is_right
    return right, texts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--steps", type=int, default=100_000)
    arguments = parser.parse_args()
    engine = stoker.build(decoder("group_query"), device=arguments.device, state="auto", capacity=POSITIONS)
    each, counts, used = arguments.steps // THREADS // ROUNDS, [], []
    with ThreadPoolExecutor(THREADS) as pool:
        for seeds in np.arange((ROUNDS + 1) * THREADS).reshape(-1, THREADS):
            counts += pool.map(functools.partial(work, engine, each), seeds)
            used.append(used_memory(arguments.device))
    # The first round warms up.
    (right, texts), (host, on_device) = np.sum(counts[THREADS:], 0), (np.array(used[1:]) - used[0]).T
    print(f"{right} of {each * THREADS * ROUNDS} steps right, in {texts} sequences on {THREADS} threads")
    print(f"MiB gained by each round's end: host {np.round(host / MIB, 2)}, device {np.round(on_device / MIB, 2)}")
    sys.exit(not (right == each * THREADS * ROUNDS and host[-1] <= 2 * HOST_GROWTH_ALLOWED and on_device[-1] <= 0))


if __name__ == "__main__":
    main()
