"""Statement generators for random programs. Each proposes a statement, which is then validated by running NumPy."""

from dataclasses import dataclass

import numpy as np

DTYPES = ["f4"] * 8 + ["f8", "f8", "f2", "f2", "i4", "i4", "i8", "i1", "i2", "u1", "u2", "u4", "u8", "?", "c8", "c16"]
SIZES = [0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 7, 8, 13, 16, 17]
STATEMENT_GENERATORS = []


@dataclass
class Statement:
    text: str
    inputs: list[str]
    gain: float = 0
    """The error amplification factor; 0 if the statement requires exact inputs."""
    rounds: bool = False
    writes: bool = False
    """Whether the statement mutates its first input instead of producing a value."""
    loses_signs: bool = False
    needs_signs: bool = False


def register_generator(weight):
    def register(function):
        def make(rng, variables):
            arrays = [name for name, value in variables.items() if isinstance(value, np.ndarray | np.generic)]
            name = rng.choices(arrays, [position**2 + 2 for position in range(len(arrays))])[0]
            return function(rng, variables, name, variables[name])

        STATEMENT_GENERATORS.extend([make] * weight)

    return register


def choose_axis(rng, array):
    return rng.randrange(-array.ndim, array.ndim) if array.ndim else None


def make_basic_index(rng, shape, keep_axes=False):
    def entry(size):
        if size and not keep_axes and rng.random() < 0.2:
            return str(rng.randrange(-size, size))
        start, stop = (rng.choice(["", "", rng.randint(-size - 1, size + 1)]) for _ in range(2))
        return rng.choice([":", "1:", ":-1", "::-1", f"{start}:{stop}:{rng.choice([1, 2, 3, -1, -2])}"])

    entries = [entry(size) for size in shape]
    if not keep_axes and rng.random() < 0.15:
        entries.insert(rng.randint(0, len(entries)), "None")
    return f"[{', '.join(entries) or '...'}]"


def choose_operand(rng, variables):
    """Return the source text of an operand, and the variables that it uses."""
    name = rng.choice(list(variables))
    return (rng.choice(["2", "-1", "0.5", "3", "0", "True"]), []) if rng.random() < 0.25 else (name, [name])


def make_index_array(rng, variables, size):
    names = [name for name, value in variables.items() if np.result_type(value).kind in "iu" and np.ndim(value) == 1]
    if names and size and rng.random() < 0.7:
        name = rng.choice(names)
        return f"{name} % {size}", [name]
    return str([rng.randrange(-size, size) for _ in range(rng.randint(1, 5) if size else 0)]), []


@register_generator(4)
def make_unary(rng, variables, x, array):
    name = rng.choice(
        ["negative", "abs", "square", "floor", "ceil", "rint", "trunc", "sign", "isnan", "isfinite", "invert",
         "logical_not", "real", "imag", "conj", "nan_to_num", "bitwise_count"]
    )  # fmt: skip
    rounds = name == "abs" and array.dtype.kind == "c"
    return Statement(f"np.{name}({x})", [x], name in ("negative", "abs"), rounds, loses_signs=name == "sign")


@register_generator(3)
def make_transcendental(rng, variables, x, array):
    name = rng.choice(["exp", "log", "sqrt", "sin", "cos", "tanh", "arctan", "log1p", "cbrt", "arcsinh"])
    if array.dtype.kind != "c" or name in ("exp", "sin", "cos"):
        gain = name in ("sin", "cos", "tanh", "arctan", "arcsinh") and array.dtype.kind != "c"
        return Statement(f"np.{name}({x})", [x], gain, rounds=True)
    return None


@register_generator(10)
def make_binary(rng, variables, x, array):
    y, names = choose_operand(rng, variables)
    first, second = rng.sample([x, y], 2)
    how = rng.choice(["+", "-", "*"] * 4 + ["/", "//", "%", "<", ">=", "==", "!=", "&", "|", "^", "<<", ">>"])
    return Statement(f"{first} {how} {second}", [x, *names], how in "+-", how == "/", needs_signs=how in ("/", "//"))


@register_generator(3)
def make_selection(rng, variables, x, array):
    (y, names), (z, more) = choose_operand(rng, variables), choose_operand(rng, variables)
    if rng.random() < 0.5:
        return Statement(f"np.where({x} > {y}, {x}, {z})", [x, *names, *more])
    name = rng.choice(["maximum", "minimum", "fmax", "fmin"])
    return Statement(f"np.{name}({x}, {y})", [x, *names], gain=_compute_ordering_gain(array), loses_signs=True)


@register_generator(2)
def make_cast(rng, variables, x, array):
    dtype = np.dtype(rng.choice(DTYPES))
    if array.dtype.kind in "fc" and dtype.kind in "iu":
        lowest = 0 if dtype.kind == "u" else -127
        if not np.all((array.real >= lowest) & (array.real <= 127)):
            return None
    return Statement(f"{x}.astype('{dtype.name}')", [x])


@register_generator(8)
def make_view(rng, variables, x, array):
    axes = rng.sample(range(array.ndim), array.ndim)
    rows = rng.choice([size for size in (1, 2, 3, 4, 5, 7) if array.size % size == 0])
    text = rng.choice(
        [x + make_basic_index(rng, array.shape)] * 5
        + [f"{x}.T", f"{x}.transpose({axes})", f"{x}.reshape({rows}, {array.size // rows})", f"{x}.ravel()"]
        + [f"np.broadcast_to({x}, {(rng.choice([1, 2, 3]), *array.shape)})", f"np.flip({x}, {choose_axis(rng, array)})"]
        + [f"{x}.diagonal({rng.randint(-1, 2)})", f"{x}.squeeze()"]
        + [f"np.lib.stride_tricks.sliding_window_view({x}, {rng.randint(1, 3)}, {choose_axis(rng, array) or 0})"]
    )
    return Statement(text, [x], gain=1)


@register_generator(5)
def make_data_movement(rng, variables, x, array):
    axis, count, y = choose_axis(rng, array), rng.randint(1, 3), rng.choice(list(variables))
    widths = [(rng.randint(0, 2), rng.randint(0, 3)) for _ in array.shape]
    mode = rng.choice(["constant", "constant", "edge", "wrap", "reflect"])
    text = rng.choice(
        [f"np.roll({x}, {rng.randint(-5, 5)}, {axis})", f"np.pad({x}, {widths}, '{mode}')", f"np.tile({x}, {count})"]
        + [f"np.repeat({x}, {count}, {axis})", f"np.tril({x}, {count - 2})", f"{x}.copy()"]
        + [f"np.concatenate([{x}, {y}], {axis})", f"np.stack([{y}, {x}], {axis or 0})"] * 2
    )
    return Statement(text, [x, y] if y in text else [x], gain=1)


def _compute_ordering_gain(array):
    """Complex numbers are ordered by real part first, so the last bit of one can choose another imaginary part."""
    return 0 if array.dtype.kind == "c" else 1


@register_generator(6)
def make_reduction(rng, variables, x, array):
    name = rng.choice(["sum"] * 4 + ["max", "max", "min", "any", "all", "argmax", "argmin", "mean", "var", "prod"])
    if name == "prod" and array.dtype.kind in "fc":
        return None
    several = tuple(rng.sample(range(array.ndim), rng.randint(0, array.ndim)))
    axis = rng.choice([None, choose_axis(rng, array), choose_axis(rng, array), several])
    if name == "var" and (array.dtype == np.float16 or array.size > 100):
        return None
    gain = {
        "sum": array.size,
        "max": _compute_ordering_gain(array),
        "min": _compute_ordering_gain(array),
        "mean": 1,
    }.get(name, 0)
    rounds = name in ("mean", "var")
    if array.dtype == np.float16 and name == "sum" and abs(array).sum(dtype=float) > 512:
        return None  # NumPy rounds its partial sums to f16.
    text = f"np.{name}({x}, {axis}, keepdims={rng.random() < 0.5})"
    return Statement(text, [x], gain, rounds, loses_signs=True)


@register_generator(2)
def make_scan(rng, variables, x, array):
    name = rng.choice(["cumsum", "cumsum", "maximum.accumulate", "diff"])
    if array.dtype == np.float16 and abs(array).sum(dtype=float) > 512:
        return None
    return Statement(f"np.{name}({x}, axis={choose_axis(rng, array) or 0})", [x], loses_signs=True)


@register_generator(3)
def make_product(rng, variables, x, array):
    y = rng.choice(list(variables))
    if max(array.shape, default=0) > 64 and np.max(abs(array), initial=0) > 8:
        return None
    forms = ["{} @ {}", "{} @ {}.mT", "{}.mT @ {}", "np.outer({}, {})", "np.inner({}, {})"]
    text = rng.choice([*forms, "np.einsum('...i,...i->...', {}, {})"]).format(x, y)
    return Statement(text, [x, y], loses_signs=True)


def make_extreme_reduction(rng, variables):
    """An exact sum or product that stays in the float range from left to right, and can leave it in other orders."""
    names = [name for name, value in variables.items() if np.ndim(value) and np.size(value) > 1]
    if not names or rng.random() < 0.7:
        return None
    x = rng.choice(names)
    axis = choose_axis(rng, variables[x])
    dtype = rng.choice(["float32", "float64"])
    exponent = np.finfo(dtype).maxexp - 1
    steps = f"np.diff((np.real({x}) > 0).astype('i4'), axis={axis})"
    name = rng.choice(["sum", "cumsum", "prod", "cumprod"])
    if name.endswith("sum"):
        text = f"np.{name}({steps}.astype('{dtype}') * 2.0**{exponent}, {axis}) / 2.0**{exponent}"
    else:
        text = f"np.frexp(np.{name}(np.ldexp(np.{dtype}(1), {steps} * {exponent - 8}), {axis}))[1]"
    with np.errstate(all="ignore"):
        is_finite = np.isfinite(eval(text, {"np": np, **variables})).all()
    return Statement(text, [x], loses_signs=True) if is_finite else None


def make_recomputed_comparison(rng, variables):
    """A comparison of inexact work, whose result is exact if each value has one bit pattern and rounds op by op."""
    names = [name for name, value in variables.items() if np.ndim(value) and np.result_type(value).kind == "f"]
    if not names or rng.random() < 0.5:
        return None
    x = rng.choice(names)
    axis = choose_axis(rng, variables[x])
    arithmetic = f"({x} * 0.3 + {x}) / 0.7"
    if rng.random() < 0.3:
        return Statement(f"{arithmetic} > {x} * (1.3 / 0.7)", [x])
    value = f"np.{rng.choice(['cos', 'cos', 'exp', 'tanh', 'arctan', 'positive'])}({arithmetic})"
    is_extreme = f"{value} == {value}.{rng.choice(['max', 'min'])}({axis}, keepdims=True)"
    return Statement(f"(({is_extreme}) & (np.sin({arithmetic}) < 2)).any({axis})", [x])


@register_generator(1)
def make_sort(rng, variables, x, array):
    name = rng.choice(["sort", "argsort"])
    return Statement(f"np.{name}({x}, {choose_axis(rng, array)}, kind='stable')", [x], loses_signs=True)


@register_generator(1)
def make_fft(rng, variables, x, array):
    if array.dtype == np.float16 or not np.isfinite(array).all() or array.size > 200:
        return None
    return Statement(
        f"np.fft.{rng.choice(['fft', 'ifft', 'rfft'])}({x}, axis={choose_axis(rng, array)})", [x], rounds=True
    )


@register_generator(3)
def make_gather(rng, variables, x, array):
    if not array.ndim:
        return None
    axis = rng.randrange(array.ndim)
    indices, names = make_index_array(rng, variables, array.shape[axis])
    return Statement(f"{x}[{':, ' * axis}{indices}]", [x, *names], gain=1)


@register_generator(9)
def make_write(rng, variables, x, array):
    value, names = choose_operand(rng, variables)
    if not isinstance(array, np.ndarray) or not array.ndim or not array.flags.writeable:
        return None
    if names and not np.can_cast(np.result_type(variables[value]), array.dtype, "same_kind"):
        return None
    index, how = make_basic_index(rng, array.shape), rng.choice(["=", "=", "+=", "*=", "-="])
    indices, more = make_index_array(rng, variables, array.shape[0])
    shifted = f"{x}[1:] {how} {x}[:-1]", f"{x}[...] {how} {x}[::-1]", f"{x}[:-1] {how} {x}[1:]"
    text, inputs = rng.choice(
        [(f"{x}{index} {how} {value}", names)] * 4
        + [(f"{x}[...] {how} {value}", names), (rng.choice(shifted), []), (f"{x}[{x} > 1] {how} 2", [])]
        + [(f"{x}[{indices}] = np.array({value})", names + more), (f"np.add({x}, {value}, out={x})", names)]
        + [(f"np.{rng.choice(['add', 'maximum'])}.at({x}, {indices}, np.array({value}, {x}.dtype))", names + more)]
    )
    return Statement(text, [x, *inputs], writes=True, loses_signs=".at(" in text)
