"""Typical stencil programs, each with the shapes of its inputs."""

import random

import numpy as np

from gaia import ops


def laplacian(u):
    return sum(np.roll(u, shift, axis) for axis in range(u.ndim) for shift in (1, -1)) - 2 * u.ndim * u


def make_unrolled_loop(step, count):
    def program(*state):
        for _ in range(count):
            state = step(*state)
            state = state if isinstance(state, tuple) else (state,)
        return state

    return program


def make_rolled_loop(step, count):
    return lambda u: ops.fori_loop(0, count, lambda _, u: step(u), u)


def heat(u):
    return u + laplacian(u) / 16


def jacobi(u, source):
    u = u.copy()
    u[1:-1, 1:-1] = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - source[1:-1, 1:-1])
    return u, source


def with_edges(u):
    u = u.copy()
    u[1:-1, 1:-1] += 0.125 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1])
    u[0], u[-1] = u[-2], 2 * u[-2] - u[-3]
    u[:, 0], u[:, -1] = 1, u[:, -2]
    return u


def wave(previous, current, speed):
    return current, 2 * current - previous + speed * laplacian(current) / 32, speed


def staggered(e, hx, hy):
    hx, hy, e = hx - 0.5 * np.diff(e, axis=0), hy + 0.5 * np.diff(e, axis=1), e.copy()
    e[1:-1, 1:-1] += 0.5 * (np.diff(hy, axis=1)[1:-1] - np.diff(hx, axis=0)[:, 1:-1])
    return e, hx, hy


def make_box_filter(mode):
    def step(u):
        padded, (rows, columns) = np.pad(u, 1, mode), u.shape
        return sum(padded[i : i + rows, j : j + columns] for i in range(3) for j in range(3)) // 2

    return step


def shrinking(u):
    return u[..., 4:] - u[..., 1:-3] * u[..., :-4] / 16


def coefficients(u, down, across):
    forcing = np.arange(u.shape[0], dtype=u.dtype)[:, None] / 64
    return down[:, None] * np.roll(u, 2, 0) / 2 + np.roll(across * u, (-1, 3), (0, 1)) / 2 + forcing, down, across


def snapshots(u):
    kept = []
    for _ in range(5):
        kept.append(u := heat(u))
    return kept[1], kept[2].max(0), kept[3][3:, 1:], u


def with_counter(u):
    return ops.fori_loop(3, 44, lambda step, u: np.roll(u, 1, 0) + np.roll(u, -1, 1) * step + u, u)


PROGRAMS = {
    "heat": (make_unrolled_loop(heat, 16), [(150, 200)], "float32"),
    "odd heat": (make_unrolled_loop(heat, 7), [(67, 131)], "float64"),
    "small heat": (make_unrolled_loop(heat, 40), [(5, 17)], "float32"),
    "ring": (make_unrolled_loop(heat, 9), [(1001,)], "float32"),
    "complex ring": (make_unrolled_loop(lambda u: u + laplacian(u), 4), [(300,)], "complex64"),
    "cube": (make_unrolled_loop(heat, 4), [(19, 37, 70)], "float32"),
    "batch": (make_unrolled_loop(lambda u: np.roll(u, 1, 1) - np.roll(u, -1, 2) + u, 5), [(3, 1, 20, 40)], "int32"),
    "images": (make_unrolled_loop(lambda u: np.roll(u, 1, 1) - np.roll(u, -1, 2) + u, 5), [(3, 20, 40)], "int64"),
    "jacobi": (make_unrolled_loop(jacobi, 6), [(70, 132)] * 2, "float32"),
    "edges": (make_unrolled_loop(with_edges, 4), [(45, 150)], "float32"),
    "wave": (make_unrolled_loop(wave, 21), [(64, 96)] * 3, "float32"),
    "staggered": (make_unrolled_loop(staggered, 4), [(41, 65), (40, 65), (41, 64)], "float32"),
    "zero padding": (make_unrolled_loop(make_box_filter("constant"), 4), [(33, 140)], "uint8"),
    "edge padding": (make_unrolled_loop(make_box_filter("edge"), 3), [(33, 40)], "int32"),
    "wrapped padding": (make_unrolled_loop(make_box_filter("wrap"), 3), [(33, 40)], "int32"),
    "shrinking": (make_unrolled_loop(shrinking, 5), [(7, 300)], "float32"),
    "coefficients": (make_unrolled_loop(coefficients, 4), [(50, 64), (50,), (64,)], "float32"),
    "snapshots": (snapshots, [(50, 64)], "float32"),
    "loop": (make_rolled_loop(heat, 53), [(40, 64)], "float32"),
    "loop with edges": (make_rolled_loop(with_edges, 20), [(40, 64)], "float32"),
    "loop with a counter": (with_counter, [(40, 64)], "int64"),
}


def generate_stencil_program(seed):
    """Return a random program on two integer fields, and their shape. It updates the first field in place."""
    choose = random.Random(seed)
    shape = (*(choose.choice([1, 2, 9, 24]) for _ in range(choose.randrange(3))), choose.choice([16, 45, 140]))
    statements = [(choose.randrange(2), _generate_statement(choose, shape)) for _ in range(choose.randrange(3, 12))]

    def program(first, second):
        fields, kept = [first, second.copy()], []
        for which, statement in statements:
            fields[which] = statement(fields[which], fields[1 - which], kept)
        first[...] = fields[0]
        return fields[0] + 1, fields[1], *kept

    return program, shape


def _generate_statement(choose, shape):
    """Return a function of the field to update, the other field and a list of additional results."""
    kind, axis = choose.randrange(11), choose.randrange(len(shape))
    sizes = [size - choose.randint(0, min(size // 4, 3)) for size in shape]
    starts = [[choose.randint(0, whole - size) for whole, size in zip(shape, sizes, strict=True)] for _ in range(3)]
    boxes = [tuple(slice(at, at + size) for at, size in zip(each, sizes, strict=True)) for each in starts]
    edges = [(slice(None),) * axis + (choose.choice([0, 1, -2, -1, 5]) % shape[axis],) for _ in range(3)]
    widths = [(0, 0) if size < 9 else (choose.randrange(3), choose.randrange(2)) for size in shape]
    mode, shifts = choose.choice(["constant", "edge", "wrap", "reflect"]), choose.choices(range(-3, 4), k=2)

    def statement(u, v, kept):
        match kind:
            case 0 | 1 | 2:
                return np.roll(u, shifts[0], axis) * 3 - np.roll(v, shifts[1], -1) + u
            case 3 | 4:
                u[boxes[0]] += u[boxes[1]] ^ v[boxes[2]]
            case 5:
                u[edges[0]] = 2 * u[edges[1]] - v[edges[2]]
            case 6:
                padded = np.pad(u, widths, mode)
                return padded[tuple(map(slice, shape))] + padded[tuple(slice(-size, None) for size in shape)]
            case 7:
                mask = u % 3 == np.arange(shape[-1]) % 3
                return np.where(np.roll(mask, 1, axis) | mask, v, np.roll(u, -1, axis))
            case 8:
                kept += [u[boxes[0]] + 1, u.max(axis) if shifts[0] > 0 else np.flip(u, axis) - v]
            case 9:
                u[..., 1:-1:2] = u[..., :-2:2] + u[..., 2::2]
            case 10:
                return u + np.roll((v * v).astype(np.int8), shifts[0], axis)
        return u

    return statement
