"""Seeded random NumPy programs, compared with NumPy itself.

    python tests/unit/support/random_programs.py 0 5000 --device opencl

A failure prints the reduced program. To keep the tolerance tight, floats are small multiples of 1/4 or special values,
on which arithmetic is exact in any order. An inexact value carries an error bound, and is passed only to operations
with bounded error amplification.
"""

import random
import sys
import time
import traceback
import warnings
from dataclasses import dataclass, field

import numpy as np
from random_statements import (
    DTYPES,
    SIZES,
    STATEMENT_GENERATORS,
    Statement,
    make_basic_index,
    make_extreme_reduction,
    make_recomputed_comparison,
)
from seeds import make_seed_parser

import gaia

MAX_EXACT_MAGNITUDE = 128
MAX_ELEMENT_COUNT = 6000


def make_input_array(seed, shape, dtype, special):
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind in "fc":
        values = rng.integers(-12, 13, shape) / 4 + (1j * rng.integers(-4, 5, shape) if dtype.kind == "c" else 0)
        unusual = [np.nan, np.inf, -np.inf, -0.0] if dtype.kind == "f" else [0]
    else:
        values = rng.integers(-7 * (dtype.kind == "i"), 2 if dtype.kind == "b" else 8, shape)
        unusual = [0] if dtype.kind == "b" else [np.iinfo(dtype).min, np.iinfo(dtype).max, 0]
    replacements = np.array(unusual, dtype)[rng.integers(len(unusual), size=shape)]
    return np.where(rng.random(shape) < 0.15 * special, replacements, np.asarray(values).astype(dtype))


@dataclass
class RandomProgram:
    setup: list[str] = field(default_factory=list)
    """Lines that make the bases b0, b1, ... and the arguments a0, a1, ..."""
    parameters: list[str] = field(default_factory=list)
    body: list[str] = field(default_factory=list)
    results: list[str] = field(default_factory=list)
    errors: dict[str, float] = field(default_factory=dict)
    """The error bound of each variable relative to NumPy's value; 0 requires equality."""
    loose_zeros: set[str] = field(default_factory=set)
    """Variables whose zeros may have either sign."""

    def source(self, returned=None):
        returned = returned or f"({''.join(f'{name}, ' for name in self.results)})"
        lines = [f"def program({', '.join(self.parameters)}):", *self.body, f"return {returned}"]
        return "\n".join([*self.setup, "\n    ".join(lines)])

    def run(self, wrap=lambda function: function, make=make_input_array, returned=None):
        """Return the results, and the final state of the base arrays."""
        scope = {"np": np, "data": make, "__name__": "random_program"}
        exec(compile(self.source(returned), "<random program>", "exec"), scope)
        with warnings.catch_warnings(action="ignore"):
            results = wrap(scope["program"])(*(scope[name] for name in self.parameters))
        return results, {name: value for name, value in scope.items() if name.startswith("b")}

    def evaluate_variables(self):
        return self.run(returned="locals()")[0]


def has_exact_arithmetic(value):
    """Whether sums of products of such values are exact."""
    array = np.asarray(value)
    if array.dtype.kind not in "fc":
        return True
    parts = np.stack([array.real, array.imag]).astype(float)
    finite = parts[np.isfinite(parts)]
    return bool(np.all(abs(finite) <= MAX_EXACT_MAGNITUDE) and np.all(finite * 4 % 1 == 0))


def compute_magnitude(value):
    array = abs(np.asarray(value).astype(complex))
    return np.max(array, where=np.isfinite(array), initial=0)


def add_arguments(program, rng):
    shape = tuple(rng.choices(SIZES, k=rng.randint(1, 3)))
    shape = shape if rng.random() < 0.85 else (*shape[:1], rng.choice([64, 131, 257]))
    dtype = rng.choice(DTYPES)
    for number in range(rng.randint(1, 4)):
        name, base = f"a{number}", f"b{number}"
        dtype = dtype if rng.random() < 0.6 else rng.choice(DTYPES)
        own = shape if rng.random() < 0.7 else tuple(rng.choice([size, 1]) for size in shape[rng.randint(0, 2) :])
        made = f"{base} = data({rng.randrange(10**6)}, {{}}, '{dtype}', {rng.random() < 0.3})"
        way = rng.choice(["plain"] * 4 + ["transposed", "strided", "offset", "aliased", "broadcast", "number"])
        if way == "number" and number:
            program.setup.append(f"{name} = {rng.choice(['0.5', '-2.0', 'np.float32(1.5)', 'np.int32(3)', '2'])}")
        elif way == "aliased" and number:
            first = program.evaluate_variables()["a0"].shape
            views = ["", ".T", *(["[::-1]", make_basic_index(rng, first, keep_axes=True)] if first else [])]
            program.setup.append(f"{name} = a0{rng.choice(views)}")
        elif way == "transposed":
            program.setup += [made.format(own[::-1]), f"{name} = {base}.T"]
        elif way in ("strided", "offset") and own:
            step = rng.choice([2, -2]) if way == "strided" else 1
            program.setup += [
                made.format((*own[:-1], own[-1] * abs(step) + 1)),
                f"{name} = {base}[..., 1:][..., ::{step}]",
            ]
        elif way == "broadcast":
            program.setup += [made.format(own[-1:]), f"{name} = np.broadcast_to({base}, {own})"]
        else:
            program.setup += [made.format(own), f"{name} = {base}"]
        program.parameters.append(name)
        program.errors[name] = 0


def try_add_statement(program, statement: Statement, before):
    """Append `statement` if NumPy accepts it and its result is comparable. Return the updated variables."""
    name, inputs = f"v{len(program.body)}", statement.inputs
    error = sum(program.errors[each] for each in inputs)
    loose = bool(program.loose_zeros.intersection(inputs))
    if (error and not statement.gain) or (loose and statement.needs_signs):
        return None
    program.body.append(statement.text if statement.writes else f"{name} = {statement.text}")
    try:
        after = program.evaluate_variables()
    except (TypeError, ValueError, IndexError, OverflowError, AttributeError, ZeroDivisionError):
        after = None
    result = None if after is None else after[inputs[0] if statement.writes else name]
    if not isinstance(result, np.ndarray | np.generic) or not is_comparable(result, statement, before):
        program.body.pop()
        return None
    rounds = result.dtype.kind in "fc" and (statement.rounds or error or not has_exact_arithmetic(result))
    if statement.writes:
        if rounds:
            program.body.pop()
            return None
        if loose or statement.loses_signs:
            program.loose_zeros.update(after)
        return after
    if rounds:
        floats = [each for each in (result, *(before[x] for x in inputs)) if np.result_type(each).kind in "fc"]
        epsilon = max(float(np.finfo(np.result_type(each)).eps) for each in floats)
        scale = max(map(compute_magnitude, floats)) * (statement.gain if error else 1) + 1
        error = error * statement.gain + 4 * epsilon * scale
    program.errors[name] = error if rounds else 0
    if loose or statement.loses_signs or result.dtype.kind == "c":
        program.loose_zeros.add(name)
    return after


def is_comparable(result, statement, before):
    if result.size > MAX_ELEMENT_COUNT or result.ndim > 5:
        return False
    if result.dtype.kind not in "fc":
        return not statement.rounds or result.dtype.kind != "b"
    # Near overflow, and from wide integers, floats depend on the order of operations and on the working precision.
    inputs = [np.asarray(before[name]) for name in statement.inputs]
    if any(compute_magnitude(each) > MAX_EXACT_MAGNITUDE for each in inputs) or compute_magnitude(result) > 2000:
        return False
    involves_complex = any(each.dtype.kind == "c" for each in (result, *inputs))
    if involves_complex and not all(np.isfinite(each).all() for each in (result, *inputs)):
        return False
    return result.dtype != np.float16 or not np.isinf(result).any() or any(np.isinf(each).any() for each in inputs)


def generate_random_program(seed):
    rng, program = random.Random(seed), RandomProgram()
    add_arguments(program, rng)
    variables, length = program.evaluate_variables(), rng.randint(2, 10)
    for _ in range(40 * length):
        if len(program.body) < length and (statement := rng.choice(STATEMENT_GENERATORS)(rng, variables)):
            variables = try_add_statement(program, statement, variables) or variables
    made = [name for name in variables if name.startswith("v")]
    program.results = [name for name in made if name == made[-1] or rng.random() < 0.3]
    for make_statement in (make_recomputed_comparison, make_extreme_reduction):
        if (statement := make_statement(rng, variables)) and try_add_statement(program, statement, variables):
            program.results.append(f"v{len(program.body) - 1}")
    return program


def copy_to_host(array):
    return array.get() if hasattr(array, "get") else np.asarray(array)


def compare_with_numpy(program, device, make=make_input_array, **options):
    """Raise if the compiled program's results or mutated arguments differ from NumPy's."""
    expected, expected_bases = program.run(make=lambda *arguments: copy_to_host(make(*arguments)))
    try:
        actual, actual_bases = program.run(lambda function: gaia.jit(function, device, strict=True, **options), make)
    except gaia.GaiaError as error:
        if "memory order" in str(error):
            return  # The one documented refusal among these programs: the outcome hangs on NumPy's internals.
        raise
    pairs = dict(zip(program.results, zip(actual, expected, strict=True), strict=True))
    pairs |= {name: (actual_bases[name], base) for name, base in expected_bases.items()}
    for name, (ours, theirs) in pairs.items():
        ours, error = copy_to_host(ours), program.errors.get(name, 0)
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), f"{name}: {ours!r} is not like {theirs!r}"
        if error:
            np.testing.assert_allclose(ours.astype(complex), theirs.astype(complex), 0, error, err_msg=name)
        else:
            np.testing.assert_array_equal(ours, theirs, err_msg=name)
        if ours.dtype.kind == "f" and not error and name in program.errors and name not in program.loose_zeros:
            zeros = theirs == 0
            np.testing.assert_array_equal(np.signbit(ours)[zeros], np.signbit(theirs)[zeros], f"signs of {name}")


def describe_failure(program, *arguments, **options):
    try:
        compare_with_numpy(program, *arguments, **options)
    except Exception as error:
        return error
    return None


def reduce_program(program, fails):
    """Return `program` without the results and statements that `fails` does not depend on."""
    for name in ("results", "body"):
        for position in reversed(range(len(getattr(program, name)))):
            kept = getattr(program, name)
            setattr(program, name, kept[:position] + kept[position + 1 :])
            is_write = name == "body" and not kept[position].partition(" = ")[0].isidentifier()
            try:
                program.run()
            except Exception:
                setattr(program, name, kept)
            else:
                # Removing a write would give later statements values that they were not validated for.
                if (is_write and position < len(kept) - 1) or not fails(program):
                    setattr(program, name, kept)
    return program


def main():
    parser = make_seed_parser(__doc__)
    parser.add_argument("--cupy", action="store_true", help="pass CuPy arrays, and views of them")
    parser.add_argument("--whole", action="store_true", help="do not reduce failing programs")
    options = parser.parse_args()
    make = make_input_array
    if options.cupy:
        import cupy

        def make(*arguments):
            return cupy.asarray(make_input_array(*arguments))

    def fails(program):
        return describe_failure(program, options.device, make, target=options.target)

    started, failed = time.perf_counter(), []
    for seed in range(options.start, options.stop):
        if fails(program := generate_random_program(seed)):
            failed.append(seed)
            program = program if options.whole else reduce_program(program, fails)
            report = "".join(traceback.format_exception(fails(program), limit=-2))
            print(f"# seed {seed}\n{program.source()}\n{report}", flush=True)
    count, seconds = options.stop - options.start, time.perf_counter() - started
    print(f"{count - len(failed)} of {count} programs match NumPy ({seconds:.0f} s). Failed seeds: {failed}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
