"""Mutates valid IR and kernel JSON at random. Each mutant must either be rejected with a diagnostic or compile.

With a device, a mutant that the interpreter can run must give the same results there.
"""

import json
import random
import re
import signal
import sys
import time
import traceback
from collections import Counter
from copy import deepcopy
from functools import cache

import numpy as np
from ir_samples import iterate_ir_samples
from seeds import make_seed_parser

import gaia
from gaia.dialects.kernel.flat import flatten_module
from gaia.dialects.kernel.flat_json import to_json
from gaia.dialects.parsing import parse_module
from gaia.runtime.comparison import count_mismatches
from gaia.runtime.random_inputs import make_random_inputs

MAX_TEXT_LENGTH = 12_000
MAX_RUN_SIZE = 1 << 18
SLOW_SAMPLES = ("pairs", "schedule_chains", "expand_classes")
UNSPECIFIED_RESULT_PATTERN = r"\b(domain|kernel|memref)\.|parts = |gaia\.partial|scf\.(while|for)"
"""IR that may not terminate or has unspecified results: races, uninitialized memory, attention's parts and padding."""
EDGE_CASE_TOKENS = (
    "",
    "0",
    "1",
    "-1",
    "3",
    "4294967296",
    "99999999999999999999",
    "1e999",
    "f64",
    "i1",
    "index",
    '"é"',
    "?",
)
EDGE_CASE_VALUES = (None, True, -1, 0, 1, 2, 1 << 32, 0.5, "", "end", "}) : () -> ()", "\ud800", [], [[]], [0], {})


@cache
def list_original_texts(sample):
    """Return the IR of `sample` after each pass, and its kernels as JSON."""
    stages = list(sample.collect_stages().values())
    texts = [text for text in stages if len(text) <= MAX_TEXT_LENGTH]
    return texts + [to_json(flatten_module(parse_module(text))) for text in texts if "kernel." in text][-1:]


def _mutate_token(text, generator):
    tokens = re.findall(r"[%@!#^]?[\w.]+|\s+|.", text)
    solid = [number for number, token in enumerate(tokens) if not token.isspace()]
    words = [number for number in solid if tokens[number][-1].isalnum()]
    at = generator.choice(words if generator.random() < 0.8 else solid)
    alike = [tokens[n] for n in solid if tokens[n][0] == tokens[at][0] or (tokens[n] + tokens[at]).isdigit()]
    others = [each for each in alike if each != tokens[at]]
    odd = [*EDGE_CASE_TOKENS, tokens[generator.choice(solid)]]
    tokens[at] = generator.choice(others if others and generator.random() < 0.6 else odd)
    return "".join(tokens)


def _mutate_size(text, generator):
    """Replace every occurrence of one dimension size, so that the types often remain consistent."""
    number = generator.choice(re.findall(r"(?<=[<x ])\d+(?=[x>,\]])", text) or ["1"])
    new = generator.choice([0, 1, 2, 3, 17, int(number) + 1, 1 << 31, 1 << 40])
    return re.sub(rf"(?<![\d%.a-wyz_]){number}(?![\d.])", str(new), text)


def _mutate_list(items, generator):
    first, second = (generator.randrange(len(items)) for _ in range(2))
    match generator.randrange(3):
        case 0:
            del items[first]
        case 1:
            items.insert(second, items[first])
        case 2:
            items.insert(second, items.pop(first))


def _mutate_lines(text, generator):
    _mutate_list(lines := text.splitlines(keepends=True), generator)
    return "".join(lines)


def _mutate_json(text, generator):
    document, places = json.loads(text), []
    containers = [document]
    for container in containers:
        for key in container if isinstance(container, dict) else range(len(container)):
            places.append((container, key))
            containers += [container[key]] * isinstance(container[key], dict | list)
    container, key = generator.choice(places)
    value, chance = container[key], generator.random()
    if chance < 0.1:
        del container[key]
    elif chance < 0.3:
        container[key] = generator.choice(EDGE_CASE_VALUES)
    elif isinstance(value, list) and value:
        _mutate_list(value, generator)
    elif isinstance(value, str) and value[-1:].isalnum() and chance < 0.6:
        container[key] = _mutate_token(value, generator)
    else:
        container[key] = deepcopy(generator.choice([each[at] for each, at in places if type(each[at]) is type(value)]))
    return json.dumps(document)


def make_mutant(sample, seed):
    generator = random.Random(seed)
    text = generator.choice(list_original_texts(sample))
    if generator.random() < 0.02:
        return text[: generator.randrange(len(text))]
    change = generator.choices([_mutate_token, _mutate_size, _mutate_lines], [7, 1, 2])[0]
    return (_mutate_json if text.startswith("{") else change)(text, generator)


def _run_text(text, device, inputs):
    arguments = [each.copy() for each in inputs]
    returned = gaia.compile(text, device)(*arguments)
    return [*(returned if isinstance(returned, tuple) else () if returned is None else (returned,)), *arguments]


def _compare_with_interpreter(text, lowered, device):
    """Compare the results on `device` with the interpreter's. Return False if `text` cannot be run."""
    specs = (*lowered.interface.arguments, *lowered.interface.results)
    if re.search(UNSPECIFIED_RESULT_PATTERN, text) or any(spec.nbytes > MAX_RUN_SIZE for spec in specs):
        return False
    inputs = make_random_inputs(lowered.interface.arguments)
    try:
        expected = _run_text(text, "interpreter", inputs)
    except (gaia.GaiaError, IndexError, ValueError):
        return False
    for found, wanted in zip(_run_text(text, device, inputs), expected, strict=True):
        assert not count_mismatches(np.asarray(found), np.asarray(wanted)), "the results differ"
    return True


def check_mutant(text, target, device=None):
    """Return "refused", "compiled" or "ran". Any other outcome raises an exception."""
    try:
        lowered = gaia.lower(text, target)
        assert lowered.source is not None and lowered.kernels is not None
    except gaia.GaiaError as error:
        if "fault in the pass" in str(error):
            raise error.__cause__ from None
        return "refused"
    return "ran" if device and _compare_with_interpreter(text, lowered, device) else "compiled"


class MutantTimeout(BaseException):
    """Not an `Exception`, so that no handler in the compiler reports it as invalid input."""


def _raise_timeout(*_):
    raise MutantTimeout


def main():
    parser = make_seed_parser(__doc__, "also run mutants there", targets=False)
    parser.add_argument("--show", action="store_true", help="print each mutant, and its whole traceback")
    options = parser.parse_args()
    chosen, counts = [each for each in iterate_ir_samples() if not each.name.startswith(SLOW_SAMPLES)], Counter()
    signal.signal(signal.SIGVTALRM, _raise_timeout)
    for seed in range(options.start, options.stop):
        sample = chosen[seed % len(chosen)]
        text = make_mutant(sample, seed)
        signal.setitimer(signal.ITIMER_VIRTUAL, 20)
        try:
            counts[check_mutant(text, sample.target, options.device)] += 1
        except (Exception, MutantTimeout) as error:
            frames = traceback.extract_tb(error.__traceback__)
            origin = [
                frame for frame in frames if "site-packages" not in frame.filename and frame.name != "_raise_timeout"
            ][-1]
            print(f"seed {seed}, {sample.name}: {error!r:.120} at {origin.filename}:{origin.lineno}", flush=True)
            print(*[text, traceback.format_exc()] * options.show, sep="\n", end="")
            counts["failed"] += 1
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    print(dict(counts), f"in {time.process_time():.0f} s")
    return bool(counts["failed"])


if __name__ == "__main__":
    sys.exit(main())
