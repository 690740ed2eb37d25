"""Calls of every function in the frontend's table. A parameter's name says which of `INPUTS` it takes."""

import numpy as np
from against_numpy import make_random_array
from numpy.lib.stride_tricks import sliding_window_view

from gaia.ops import fori_loop

INPUTS = {
    "x": make_random_array((4, 5)),
    "y": make_random_array((4, 5), seed=1),
    "t": make_random_array((2, 3, 4), seed=2),
    "v": make_random_array(7, seed=3),
    "w": make_random_array(3, seed=4),
    "q": make_random_array((4, 4), np.float64, seed=5),
    "h": make_random_array((4, 5), np.float16, seed=6),
    "z": make_random_array((3, 6), np.complex64, seed=7),
    "n": make_random_array((4, 5), np.int32, seed=8),
    "u": make_random_array((4, 5), np.uint8, seed=9),
    "m": make_random_array((4, 5), bool, seed=10),
    "i": np.array([3, 0, -1, 1, 0]),
    "j": np.array([[1], [-2]], np.int8),
    "e": np.zeros((0, 3), np.float32),
    "s": np.array([[np.nan, 1, np.inf, -0.0], [2, np.nan, -np.inf, 0.5], [-3, 4, 4, 1]], np.float32),
    "g": np.array([[np.nan, 1, 3, -2], [2, np.nan, np.nan, 0.5], [-3, 4, 4, 1]], np.float32),
    "a": 0.3,
    "k": np.int64(2),
}


def assign_item(array, index, value):
    array[index] = value
    return array


def apply_in_place(action, array):
    action(array)
    return array


CALLS = {
    # Creation and conversion
    "filled": lambda a: (np.zeros(3), np.ones((2, 1), int), np.full((2, 2), a), np.full(3, [1, 2, 3], "f4")),
    "empty": lambda x: (assign_item(np.empty(5, x.dtype), ..., x[0]), assign_item(np.empty_like(x), slice(None), 2)),
    "like": lambda n: (np.zeros_like(n), np.ones_like(n, float), np.full_like(n, 2.7), np.zeros_like(n, shape=2)),
    "eye": lambda: (np.eye(3), np.eye(2, 4, 1, np.float32), np.identity(2, int), np.tri(3, 4, -1)),
    "arange": lambda: (np.arange(4), np.arange(1, 2, 0.1), np.arange(9, 2, -3, "i2"), np.arange(0), np.arange(3.0)),
    "linspace": lambda a, w: (
        np.linspace(0, a, 5),
        np.linspace(0, np.sign(w.real.astype(float)) * 1e-323, 9) != 0,
        np.linspace(w, 2, 4, False, axis=1),
        np.linspace(0, 9, 4, dtype=int),
    ),
    "linspace_step": lambda a: (np.linspace(0, 1, 3, retstep=True), np.linspace(1, 2, 1), np.logspace(0, 2 * a, 3)),
    "grids": lambda v, w: (np.meshgrid(v, w), np.meshgrid(v, w, indexing="ij", sparse=True), np.indices((2, 3))),
    "index_tricks": lambda w, a: (np.mgrid[0:2, 0:1:3j], np.ogrid[:2, :3], np.r_[w, 1, w], np.c_[w, w]),
    "array": lambda x, a: (np.array([x[0, 0], a, 1]), np.array([[1, 2], [3, 4]]), np.array(x, "f8", ndmin=3)),
    "asarray": lambda x: (np.asarray(x, int), np.asanyarray(x), np.ascontiguousarray(x.T), np.asfortranarray(x)),
    "astype": lambda x: (x.astype("f2"), np.astype(x, np.int16), np.copy(x), x.view(np.uint32), x.sum().astype(int)),
    "scalar_types": lambda x, a: (np.float16(x), np.float32(a), float(x[0, 0]) * x, int(x[0, 0] * 9), x[1, 1].item()),
    "diag": lambda x, w: (np.diag(x), np.diag(w), np.diag(w, 1), np.diag(w, -2), np.vander(w)),
    "triangles": lambda t: (np.tril(t), np.triu(t, 1)),
    "questions": lambda x, z, a: (
        (np.shape(x), np.ndim(x), np.size(x, 1), len(x), x.nbytes, x.T.strides, x.T.flags.c_contiguous),
        (np.iscomplexobj(z), np.isrealobj(z), np.isscalar(a), np.isscalar(x), np.can_cast(x, "f8")),
        (np.result_type(x, a, np.int8).name, isinstance(x, np.ndarray), isinstance(a, float), type(a).__name__),
    ),
    # Shapes
    "reshape": lambda t, e: (t.reshape(4, -1), np.reshape(t, (3, 8), order="F"), t.T.reshape(-1), e.reshape(3, 0)),
    "ravel": lambda t: (t.ravel(), t.T.ravel("K"), t.flatten("F"), t[:, ::2].ravel()),
    "transpose": lambda t: (t.T, t.mT, t.transpose(1, 0, 2), np.permute_dims(t, (2, 0, 1)), t.swapaxes(0, -1)),
    "move_axes": lambda t: (np.moveaxis(t, 0, -1), np.rollaxis(t, 2), np.expand_dims(t, (0, 2)), t[:1].squeeze()),
    "atleast": lambda w, a: (np.atleast_1d(a), np.atleast_2d(w), np.atleast_3d(w)),
    "broadcast": lambda w, j: (np.broadcast_to(w, (2, 3)), np.broadcast_arrays(w, j)),
    "flip": lambda x: (np.flip(x), np.flip(x, 1), np.fliplr(x), np.flipud(x), np.rot90(x), np.rot90(x, 3)),
    "diagonal": lambda x, t: (x.diagonal(), np.diagonal(x, -1), np.diagonal(t, 1, 2, 0), x.diagonal(9), x.T.trace(1)),
    "windows": lambda v, x: (sliding_window_view(v, 3)[::2], sliding_window_view(x.T, (2, 3))),
    "parts": lambda z, x: (z.real, np.imag(z), x.imag, z[0, 0].imag, z.conj(), np.angle(z), np.angle(x, True)),
    "concatenate": lambda x, n, e, w: (
        np.concatenate([x, n], 1),
        np.concat([e, w[None]]),
        np.concatenate([x, x], None),
    ),
    "stack": lambda x, y: (np.stack([x, y], -1), np.hstack([x, y]), np.vstack([x, y[0]]), np.dstack([x, y])),
    "join": lambda w, x: (
        np.column_stack([w, w]),
        np.append(x, 1),
        np.block([[x, x], [x, x]]),
        np.delete(x, [0, 2], 1),
    ),
    "insert": lambda x, v, n: (
        np.insert(x, 1, 5),
        np.insert(x, -1, x[:, 0], 1),
        np.insert(x, [1], x[:, :2], 1),
        np.insert(x, [2, 0, 2], x[0], 0),
        np.insert(n, slice(1, None, 2), 2.5, 1),
        np.insert(v, [], 1),
        np.insert(v, np.arange(len(v)) > 2, 0),
    ),
    "insert at run time": lambda x, v, w: (
        np.insert(np.sort(v), np.searchsorted(np.sort(v), w), w),
        np.insert(x, -v.argmax() % 2 - 1, x[0], 0),
    ),
    "split": lambda t: (
        np.split(t, 2, -1),
        np.array_split(t, 2, 1),
        np.hsplit(t, [1]),
        np.vsplit(t, 2),
        np.dsplit(t, 4),
    ),
    "unstack": lambda t: (np.unstack(t, axis=1), list(t)),
    "roll": lambda x, k, e: (np.roll(x, 7), np.roll(x, (1, -2), (0, 1)), np.roll(x, k, 1), np.roll(e, 1, 0)),
    "repeat": lambda x, w: (
        np.repeat(x, 2),
        x.repeat(3, 0),
        np.repeat(w, [2, 0, 1]),
        np.tile(x, (2, 1, 3)),
        np.tile(w, 0),
    ),
    "resize": lambda w: np.resize(w, (2, 4)),
    "pad": lambda x, a: (
        np.pad(x, 1),
        np.pad(x, ((1, 0), (2, 3)), constant_values=a),
        np.pad(x, 1, constant_values=(1, 2)),
    ),
    "pad_modes": lambda x, n: [np.pad(x, ((1, 2), (6, 0)), mode) for mode in ("edge", "wrap", "reflect", "symmetric")],
    "pad_statistics": lambda n: [np.pad(n, 1, mode) for mode in ("maximum", "minimum", "mean", "median")],
    "pad_options": lambda x, n: (
        [np.pad(each, (2, 3), "linear_ramp", end_values=((1, 2), (0, -3))) for each in (x, n)],
        [np.pad(n, ((1, 9), (12, 2)), mode, reflect_type="odd") for mode in ("reflect", "symmetric")],
        (np.pad(x, 1, "mean", stat_length=(2, 9)), np.pad(x[:1], 2, "reflect", reflect_type="odd")),
    ),
    # Indexing
    "basic": lambda t: (
        t[1],
        t[-1, 2, 3],
        t[..., ::-2],
        t[None, :, 1:, None, -1],
        t[:, 5:],
        t[::-1][:, ::-1][1:],
        t[()],
    ),
    "run_time_position": lambda x, k, i: (x[k], x[i[0], 1:], x[:, i[2]], x[k, i[1]], assign_item(x, (k, slice(2)), 0)),
    "arrays": lambda x, i, j: (x[i], x[:, j], x[i, i], x[j, i], x[[0, 2]], x[[]], x[1, i], x[np.ix_([0, 1], [2, 4])]),
    "arrays_apart": lambda t, j: (t[j, :, j], t[0, :, [1, 2]], t[:, j, j], t[..., j, None], t[[0], ..., [1]]),
    "constant_masks": lambda x, t: (
        x[np.arange(4) % 2 == 0],
        t[0, :, [True, False, True, True]],
        x[np.tri(4, 5, 0, bool)],
    ),
    "assign_slices": lambda x, y, t: (
        assign_item(x, np.s_[1:, ::-2], y[:3, :3]),
        assign_item(t, np.s_[..., 0], [[1, 2, 3]]),
    ),
    "assign_arrays": lambda x, y, i, t, j: (assign_item(x, i, y[0] * i[:, None]), assign_item(t, np.s_[j, :, j], 7)),
    "assign_masks": lambda x, y, m, n: (
        assign_item(x, m, y[m] * 2 + x[m]),
        assign_item(n, n < 0, 0),
        assign_item(y, m[:, 0], y[0]),
    ),
    "assign_mask_axis": lambda x, m: assign_item(x, np.s_[1:, m[0]], -x[1:, m[0]]),
    "nonzero": lambda x, y, m: (
        (x[np.where(m)].sum(), x[:, np.flatnonzero(y[0] > 0)].mean(1), m.nonzero()[1].max(), np.nonzero(np.eye(2))),
        assign_item(x.copy(), np.where(m), y[m] * 2),
        assign_item(y.copy(), (np.where(x[:, 0] > 0)[0], slice(1, 3)), 7),
    ),
    "nth_selected": lambda x, m: (np.where(m)[1][0], x[m][2], x[m][-1], x[m.any(1)][-2]),
    "within_masks": lambda x, m: (x[m[:, 1]][:, 1].sum(), np.count_nonzero(x[m] > 0), np.clip(x[m], 0, 1).mean()),
    "lists_of_arrays": lambda x, a: (np.maximum.reduce([x, -x, 2 * x]), np.exp([x[0, 0], a]), np.sum([x, x], 0)),
    "positional_out": lambda x, y: (
        x.mean(0, None, None, True),
        np.clip(x, 0, 1, x),
        y.max(0, x[0]),
        y.std(0, "f8", None, 1),
    ),
    "array_api": lambda t: (np.linalg.trace(t), np.linalg.diagonal(t), np.linalg.matrix_transpose(t)),
    "masked_reductions": lambda x, m: (x[m].sum(), x[m[:, 1]].mean(axis=0), np.max(x[m]), abs(x[x < 0]).std()),
    "take": lambda x, i: (
        np.take(x, i),
        x.take(i, 1),
        np.take(x, i * 3, 0, mode="wrap"),
        np.take(x, i * 9, mode="clip"),
    ),
    "along_axis": lambda x, u, y: (
        np.take_along_axis(x, u % 5, 1),
        apply_in_place(lambda y: np.put_along_axis(y, x.argmax(0, keepdims=True), 0, 0), y),
    ),
    "put": lambda x, y, i, m, n: (
        apply_in_place(lambda x: x.put(i[:4], [1, 2]), x),
        apply_in_place(lambda y: np.putmask(y, m, [1, 2, 3]), y),
        apply_in_place(lambda n: np.copyto(n, 3, where=m), n),
    ),
    "fill": lambda x, y, q: (
        apply_in_place(lambda x: np.fill_diagonal(x, np.inf), x),
        apply_in_place(lambda y: y.fill(2), y),
        apply_in_place(lambda q: np.fill_diagonal(q, [1, 2]), q),
    ),
    "where": lambda x, n, m: (
        np.where(m, x, 0),
        np.where(n, 1, 2.5),
        np.where(m[0], n, x),
        np.select([m, n > 0], [x, 1], -1),
    ),
    "choose": lambda u, x: (np.choose(u % 3, [x, 1, -x]), np.unravel_index(x.argmax(), x.shape)),
    # Ufunc methods
    "out": lambda x, y, m, n: (
        np.add(x, 1, out=y, where=m),
        np.multiply(n, 2, x),
        np.add(n, n, dtype="f4"),
        np.sum(x, 0, out=y[0]),
    ),
    "reduce": lambda n, m, x: (
        (np.add.reduce(n, None), np.bitwise_xor.reduce(n, 1), np.logical_xor.reduce(m), np.logaddexp.reduce(x)),
        (np.subtract.reduce(x), np.maximum.reduce(n, 1, initial=0, where=m), np.bitwise_and.reduce(n)),
    ),
    "accumulate": lambda n, x, m: (np.maximum.accumulate(n, 1), np.subtract.accumulate(x), np.logical_or.accumulate(m)),
    "outer": lambda w, j: (np.subtract.outer(w, j), np.outer(w, j), np.linalg.outer(w, w)),
    "at": lambda x, y, n, i, m: (
        (apply_in_place(lambda x: np.add.at(x, i, y[0]), x), apply_in_place(lambda y: np.subtract.at(y, (i, i), 1), y)),
        (
            apply_in_place(lambda n: np.maximum.at(n, np.s_[:, i], 2), n),
            apply_in_place(lambda m: np.logical_or.at(m, i, True), m),
        ),
    ),
    "at_in_turns": lambda x, y, n, u, i, j: (
        (apply_in_place(lambda x: np.divide.at(x, i, y[0]), x), apply_in_place(lambda y: np.negative.at(y, (j, i)), y)),
        (
            apply_in_place(lambda n: np.bitwise_xor.at(n, np.s_[:, i], u), n),
            apply_in_place(lambda u: np.add.at(u, i, 1.5), u),
        ),
    ),
    "index_makers": lambda q, i: (
        q[np.ix_(i, [0, 2])],
        [q[make(q)] for make in (np.diag_indices_from, np.tril_indices_from, np.triu_indices_from)],
    ),
    # Reductions and statistics
    "sum": lambda t, u, m, e: (
        t.sum(),
        t.sum((0, 2), keepdims=True),
        t.sum(()),
        u.sum(0),
        m.sum(),
        e.sum(0),
        u.sum(dtype="u1"),
    ),
    "sum_options": lambda x, m, n: (
        x.sum(1, where=m),
        x.sum(initial=2),
        np.prod(n[:2], 0),
        x.prod(1, float),
        x[0, 0].sum(),
    ),
    "extremes": lambda s, n, e: (
        s.max(1),
        np.amin(s, 0),
        np.amax(n),
        n.min(),
        e.max(0, initial=1),
        e.max(1),
        np.ptp(n, 1),
    ),
    "reduceat": lambda x, v, u, h, s, i: (
        (np.add.reduceat(v, [0, 4, 1, 5, 5, 2, 6]), np.add.reduceat(x, abs(i), 1), np.add.reduceat(h, [0, 3])),
        (np.multiply.reduceat(u, [1]), np.maximum.reduceat(s, [0, 1], -1), np.logical_or.reduceat(v, abs(i[:0]))),
    ),
    "truth": lambda x, m, e: (x.all(), m.any(0), np.all(m, 1, keepdims=True), e.all(0), np.count_nonzero(m, 1)),
    "positions": lambda s, n, e: (s.argmax(1), s.argmin(), np.argmax(n, 0, keepdims=True), e.argmin(1)),
    "running": lambda x, u: (
        x.cumsum(),
        np.cumsum(u, 1),
        x.cumprod(0),
        np.cumulative_sum(x, axis=1, include_initial=True),
        np.cumulative_prod(x[0]),
    ),
    "nan_forms": lambda g: (
        np.nansum(g, 0),
        np.nanprod(g),
        np.nanmax(g, 1),
        np.nanmin(g),
        np.nancumsum(g),
        np.nancumprod(g, 1),
    ),
    "nan_statistics": lambda g: (
        np.nanmean(g, 0),
        np.nanvar(g, 1, ddof=2),
        np.nanstd(g),
        np.nanargmax(g, 1),
        np.nanargmin(g),
    ),
    "mean": lambda x, n, h, z, m, e: (
        x.mean(0),
        n.mean(),
        h.mean(1, keepdims=True),
        z.mean(1),
        x.mean(1, where=m),
        e.mean(0),
    ),
    "spread": lambda x, n, h, z: (x.var(), x.std(0, ddof=1), np.var(n, 1), h.std(1), z.var(0), np.std(x, correction=1)),
    "average": lambda x, u, w, t: (np.average(x), np.average(x, 1, u + 1, True), np.average(t, 1, abs(w))),
    "norm": lambda x, z, n: (
        [np.linalg.norm(z), np.linalg.norm(n, axis=0)] + [np.linalg.norm(x, p, 1) for p in (0, 1, 3, np.inf)]
    ),
    "matrix_norm": lambda x: (
        np.linalg.matrix_norm(x),
        np.linalg.norm(x, 1),
        np.linalg.norm(x, -np.inf),
        np.linalg.vector_norm(x),
    ),
    "covariance": lambda x, y, v: (np.cov(x), np.cov(x, y, False, True), np.cov(v), np.corrcoef(x)),
    "bincount": lambda u, x: (
        np.bincount(u.ravel(), minlength=12),
        np.bincount(u[0], x[0], 10),
        np.bincount(np.arange(3)),
    ),
    "histogram": lambda x, y: (
        np.histogram(x, 4),
        np.histogram(x, 3, (-1, 1), True),
        np.histogram(x, [-1, 0, 3], weights=y),
    ),
    "bins": lambda x, n: (np.histogram_bin_edges(n, 3), np.digitize(x, [-1, 0, 1]), np.digitize(n, [3, 0, -3], True)),
    "median": lambda x, g, n: (np.median(x), np.median(n, 1, keepdims=True), np.median(g, 1), np.nanmedian(g, 0)),
    "quantile": lambda x, g, a: (
        np.quantile(x, a),
        np.percentile(x, [10, 75], 1),
        np.nanquantile(g, 0.4, 1),
        np.nanpercentile(g, 100),
    ),
    "quantile_methods": lambda g, n: [
        (np.quantile(n, [0.3, 0.5], 0, method=each), np.nanpercentile(g, 70, 1, method=each))
        for each in ("lower", "higher", "nearest", "midpoint")
    ],
    # Sorting
    "sort": lambda s, n, z: (
        np.sort(s),
        np.sort(n, None),
        n.argsort(0, kind="stable"),
        np.sort(z),
        apply_in_place(lambda n: n.sort(), n),
    ),
    "partition": lambda v, n: (np.partition(v, 2)[2], np.argpartition(v, 2)[2], np.lexsort(n[:2] // 4)),
    "search": lambda v, x, n, u: (
        np.searchsorted(np.sort(v), x),
        v.searchsorted(0.1, "right", v.argsort()),
        np.isin(n, u[0]),
    ),
    "long_isin": lambda n: np.isin(n, np.arange(-200, 200, 3), invert=True),
    "interp": lambda x, v: (np.interp(x, np.linspace(-1, 1, 7), v), np.interp(x, [0, 1], [2, 3], -1, 9)),
    # Elementwise functions and differences
    "clip": lambda s, u, x: (np.clip(s, -1, 2), u.clip(-5, 300), x.clip(max=x[0]), np.clip(u, 1.5, None)),
    "round": lambda q, n, z: (np.round(q), q.round(2), np.around(n * 7, -1), n.round(), z.round(), np.fix(q)),
    "special_values": lambda s, z: (
        np.nan_to_num(s),
        np.nan_to_num(s, nan=1, posinf=2),
        np.isposinf(s),
        np.isneginf(s),
        np.isreal(z),
        np.iscomplex(s),
    ),
    "close": lambda s, x, y: (
        np.isclose(s, s + 1e-6),
        np.asarray([np.allclose(s, s, equal_nan=True), np.array_equal(x, y)]),
        np.isclose(x, 0, atol=1),
    ),
    "differences": lambda x, m, q: (
        np.diff(x),
        np.diff(x, 2, 0, prepend=0),
        np.diff(m),
        np.gradient(q),
        np.gradient(x, 0.5, axis=1),
    ),
    "calculus": lambda x, w, q: (np.trapezoid(x, dx=0.5), np.polyval(w, x), np.sinc(q), np.unwrap(q * 4)),
    "powers": lambda x, n, a: (x**2, x**3, abs(x) ** 0.5, x**-1, x**0, abs(x) ** a, n**2, 2**x, n**0.0, 2 ** abs(n)),
    "integer_comparisons": lambda u, n: (u < 300, u == -1, u < 256, n.astype("i8") < u.astype("u8"), u >= n),
    # Products
    "matmul": lambda x, y, t, q, n: (
        x @ y.T,
        x[0] @ y[0],
        x @ y[0],
        x[:, 0] @ y,
        t @ q,
        q[0] @ t.mT,
        t @ t.mT,
        n @ n.T,
    ),
    "dot": lambda x, t, z, q: (
        x.dot(x.T),
        np.dot(2, x),
        np.dot(q, t.mT),
        np.inner(t, q),
        np.vdot(z, z),
        np.linalg.matmul(z, z.T),
    ),
    "vectors": lambda t, z, w, x: (
        np.vecdot(z, z[0]),
        np.linalg.vecdot(x, x, axis=0),
        np.cross(t, w, axisa=1),
        np.linalg.cross(w, 2 - w),
    ),
    "tensordot": lambda t, x, q: (
        np.tensordot(t, x, 1),
        np.linalg.tensordot(t, t, axes=([0, 2], [0, 2])),
        np.kron(x[:2], q[:2]),
    ),
    "chains": lambda q, x: (np.linalg.matrix_power(q, 5), np.linalg.multi_dot([x.T, q, x])),
    "einsum": lambda x, y, t, q: (
        (
            np.einsum("ij,kj", x, y),
            np.einsum("ii", q),
            np.einsum("ii->i", q),
            np.einsum("ij->ji", x),
            np.einsum("ij,ij->i", x, y),
        ),
        (
            np.einsum("...j,jk->k...", t, x),
            np.einsum("bij,bkj->bik", t, t),
            np.einsum("i,j", x[0], y[1]),
            np.einsum(x, [0, 1], y, [0, 1], []),
        ),
        (np.einsum("ij,jk,lk->il", x[:, 1:], x, y, optimize=True), np.einsum("ij,ij->j", x[:1], y)),
    ),
    "convolve": lambda v, w, z: [
        f(p, r, mode)
        for f in (np.convolve, np.correlate)
        for p, r in ((v, w[:2]), (z[0, :4], v))
        for mode in ("full", "same", "valid")
    ],
    # Fourier transforms
    "fft": lambda z, x: (np.fft.fft(z), np.fft.ifft(z, 4, 0, "ortho"), np.fft.fft(x, 3, norm="forward")),
    "real_fft": lambda x, q, z: (
        np.fft.rfft(x),
        np.fft.irfft(z),
        np.fft.irfft(z, 7),
        np.fft.rfft(q, axis=0),
        np.fft.hfft(z),
        np.fft.ihfft(x),
    ),
    "fft2": lambda z, x: (np.fft.fft2(z), np.fft.ifft2(z), np.fft.rfft2(x), np.fft.irfft2(z, (3, 5))),
    "fftn": lambda t, z: (np.fft.fftn(t), np.fft.ifftn(t, (2, 2), (2, 0)), np.fft.rfftn(t), np.fft.irfftn(z)),
    "frequencies": lambda x, a: (
        np.fft.fftshift(x),
        np.fft.ifftshift(x, 1),
        np.fft.fftfreq(5, a),
        np.fft.rfftfreq(6, a),
    ),
    # Python numbers that are known only at run time
    "counter_beside_bytes": lambda u: fori_loop(254, 259, lambda i, s: s + (u < i) + (u == i), np.zeros(u.shape, int)),
    "int_beside_bytes": lambda u, i: (
        np.clip(u, -87 * int(i[0]), 87 * int(i[0])),
        np.clip(u.astype("u8"), int(i[2]), int(i[0])),
        np.searchsorted(np.sort(u[0]), 87 * int(i[0])),
    ),
    "python_bools": lambda x, i: (
        fori_loop(0, 4, lambda n, s: s + ((n > 0) + (n > 1) - True) * 0.5, x),
        x * divmod(i[0].item() > 1, 2.0)[1],
        (i[0].item() > 1) & (i[1].item() > 1),
    ),
    # Edge cases
    "masked_power": lambda n: ((n[n >= 0] ** n[n >= 0]).sum(), np.power(2, n, out=n.copy(), where=n > 0)),
    "part_of_a_selection": lambda z: apply_in_place(lambda chosen: setattr(chosen, "real", 1), z[abs(z) > 1]).sum(),
    "wider_out": lambda u: (
        np.prod(u + 99, 1, out=np.zeros(4)),
        np.cumprod(u.ravel() + 9, out=np.ones(20)),
    ),
    "nothing_to_put": lambda x, i, m: (
        apply_in_place(lambda a: a.put(i, []), x),
        apply_in_place(lambda a: np.putmask(a, m, []), x),
    ),
    "infinite_heights": lambda v: np.interp(v, [-9, -1, 0, 9], [np.inf, np.inf, 1, -np.inf]),
    "histogram_of_bytes": lambda u: np.histogram(u, 256, (0, 256)),
    "matvec": lambda t, q, z: (np.matvec(t, q[0]), np.vecmat(z[:, 0], z)),
    "index_trick_options": lambda w, x, a: (
        (np.mgrid[0:a:4j], np.mgrid[1:2:0.3], np.ogrid[-1:1:3j, 5:0:-2]),
        (np.r_[w, 0:3, 0:1:3j], np.r_["0,2", w, w], np.r_["-1,3,-2", w, w], np.c_[x, x[:, 0]], np.c_[0:3, w]),
    ),
    "einsum_views": lambda q, t: (
        np.einsum("ii->i", q).fill(0),
        np.einsum("iij->ji", t[:, :2])[0].fill(1),
        np.einsum("ij->ji", q)[0].fill(2),
        np.einsum("ij->i", q[:, :1]).fill(3),
    ),
    "equality_types": lambda x, y: (np.allclose(x, y), np.array_equal(x, x), np.allclose(x, x) + np.array_equal(y, y)),
    "quantile_corners": lambda n, s: (
        np.quantile(n, [0, 1], 0),
        np.nanquantile(s, [0, 0.5, 1], 1),
        np.quantile(s[:, 2], 0.5, method="midpoint"),
    ),
    "gradient_coordinates": lambda s, v, n: (
        np.gradient(s, np.arange(3), [1, 2, 4, 9], edge_order=2),
        np.gradient(v, np.cumsum(abs(v))),
        np.gradient(n, np.array([200, 90, 80, 7, 0], np.uint8), axis=1),
    ),
    "unwrap_periods": lambda n, s: (np.unwrap(n, period=4), np.unwrap(n, 4, 0, period=5), np.unwrap(s * 4)),
    "axis_orders": lambda t: (
        [np.rot90(t, turns, (2, 0)) for turns in range(4)],
        [np.rollaxis(t, 1, start) for start in range(-3, 4)],
    ),
    "product_chains": lambda x, y, q, t, w: (
        np.linalg.multi_dot([q[0], x, y.T, q, q[1]]),
        np.linalg.matrix_power(q, 7),
        np.kron(w, t),
        np.linalg.vector_norm(t, axis=(2, 0), ord=1, keepdims=True),
    ),
    "flat_along_axis": lambda x, i: (np.take_along_axis(x, i, None), np.put_along_axis(x, i, 7, None)),
}
