"""The programs of `random_programs.py`, with one of their sizes dynamic, at several values of it.

python tests/unit/support/random_sizes.py 0 2000 --device opencl
"""

import random
import sys
import traceback
from collections import Counter

import numpy as np
from random_programs import describe_failure, generate_random_program, make_input_array, reduce_program
from seeds import make_seed_parser

BUCKETS = (24, 80, 320)


def make_resizing_factory(old, new):
    """Return an array factory that replaces size `old` with `new`, also in strided bases (n + 1 and 2n + 1)."""

    def make(seed, shape, dtype, special):
        last = [{old: new, old + 1: new + 1, 2 * old + 1: 2 * new + 1}.get(size, size) for size in shape[-1:]]
        return make_input_array(seed, (*(new if size == old else size for size in shape[:-1]), *last), dtype, special)

    return make


def list_shapes(program, make):
    found = []
    program.run(lambda _: lambda *arguments: found.extend(map(np.shape, arguments)), make)
    return dict(zip(program.parameters, found, strict=True))


def check_sizes(program, seed, device, **options):
    """For each size that NumPy accepts: None on success, "refused", or the error."""
    rng, before = random.Random(seed), list_shapes(program, make_input_array)
    old = rng.choice(before["a0"] or [0])
    for new in (old, old + rng.randint(1, 9), max(old - rng.randint(1, 4), 2)) if old > 1 else ():
        try:
            program.run(make=(make := make_resizing_factory(old, new)))
            other = list_shapes(program, make_resizing_factory(old, old + 3))
        except (ValueError, IndexError, TypeError):
            continue
        axes = {name: [n for n, size in enumerate(shape) if size != other[name][n]] for name, shape in before.items()}
        dynamic = {name: changed for name, changed in axes.items() if changed}
        error = describe_failure(program, device, make, dynamic=dynamic, buckets=BUCKETS, **options)
        if "cannot be dynamic" in str(error):
            yield "refused"
        # The error bounds were computed for the first size, and may not hold at the others.
        elif error is None or not describe_failure(program, device, make, **options):
            yield error


def main():
    options, counts = make_seed_parser(__doc__).parse_args(), Counter()
    for seed in range(options.start, options.stop):

        def run(program, seed=seed):
            return list(check_sizes(program, seed, options.device, target=options.target))

        def fails(program):
            return next((each for each in run(program) if isinstance(each, Exception)), None)

        found = run(program := generate_random_program(seed))
        counts.update("failed" if isinstance(each, Exception) else each or "matched" for each in found)
        if any(isinstance(each, Exception) for each in found):
            report = "".join(traceback.format_exception(fails(reduce_program(program, fails)), limit=-2))
            print(f"# seed {seed}\n{program.source()}\n{report}", flush=True)
    print(dict(counts))
    return bool(counts["failed"])


if __name__ == "__main__":
    sys.exit(main())
