"""Structured control flow: loops that are not unrolled, and data-dependent branches.

Outside a trace, each function runs the equivalent Python statement. The state is any nest of tuples, lists and dicts.
It is copied on entry, so a body may modify it in place.
"""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from xdsl.dialects import arith, scf
from xdsl.dialects.builtin import IntegerAttr, i64
from xdsl.ir import Block, Region, SSAValue

from gaia.dialects import tensorop
from gaia.dialects.elements import BOOL, I64, DType, kind
from gaia.dialects.errors import GaiaError
from gaia.frontend.registry import Traced
from gaia.frontend.trace import active_trace, get_current_trace
from gaia.frontend.tracer import Tracer, is_weak
from gaia.frontend.trees import Structure, flatten, map_leaves, unflatten
from gaia.frontend.values import Value, as_array, cast, full, get_common_dtype, reshape_view
from gaia.runtime.arrays import is_array


def _as_state(leaf: Any) -> Value:
    """`leaf` as a traced array that records whether it was a NumPy scalar or a weakly typed Python number."""
    array = as_array(leaf)
    return array if array is leaf or isinstance(leaf, np.ndarray) else array.as_result(is_weak(leaf))


def _wrap_like(value: SSAValue, template: Tracer) -> Tracer:
    tracer = Tracer.of(value)
    return tracer.as_result(template.is_weak) if template.is_scalar else tracer


def _flatten_state(tree: Any) -> tuple[list[Value], Structure]:
    """The leaves of `tree` as traced arrays, and its structure. None leaves stay None and carry no SSA value."""
    leaves, structure = flatten(tree)
    return [None if leaf is None else _as_state(leaf) for leaf in leaves], structure


def _get_ssa_values(state: Sequence[Value]) -> list[SSAValue]:
    return [leaf.ssa for leaf in state if leaf is not None]


def _rebuild_state(structure: Structure, templates: Sequence[Value], values: Sequence[SSAValue]) -> Any:
    remaining = iter(values)
    return unflatten(
        structure, [None if template is None else _wrap_like(next(remaining), template) for template in templates]
    )


def _unify_dtypes(first: Value, second: Value, description: str) -> DType | None:
    """The common dtype of two values of one variable, after promoting a weakly typed Python number."""
    if first is None and second is None:
        return None
    if first is not None and second is not None and first.shape == second.shape:
        dtype = get_common_dtype(first, second)
        if all(value.is_weak or value.dtype == dtype for value in (first, second)):
            return dtype
    raise GaiaError(f"{description} must have one shape and dtype, not {first} and {second}")


def _as_host_scalar(value: Any, dtype: DType) -> SSAValue:
    """`value` as a scalar SSA value on the host, for a loop bound or a branch condition."""
    trace = get_current_trace()
    if dtype == I64 and not isinstance(value, Traced):
        return trace.add(arith.ConstantOp(IntegerAttr(operator.index(value), i64))).result
    array = as_array(value)
    if array.size != 1 or (dtype == I64 and kind(array.dtype) not in "iu"):
        raise TypeError(f"expected {'an integer' if dtype == I64 else 'one truth value'}, not {array}")
    tensor = cast(reshape_view(array, ()), dtype).ssa
    return tensor.owner.input if isinstance(tensor.owner, tensorop.SplatOp) else trace.emit(tensorop.ItemOp, tensor)


def _trace_loop_body(step: Callable[..., Any], initial: Any, counted: bool) -> tuple[Block, list[Value], Structure]:
    """Trace `step` into a block, and return it with the initial state and its structure.

    The body is traced again whenever it promotes a weakly typed Python number in the state.
    """
    trace = get_current_trace()
    state, structure = _flatten_state(initial)
    while True:
        block = Block(arg_types=[i64] * counted + [value.type for value in _get_ssa_values(state)])
        with trace.enter_scope(block):
            counter = [Tracer.of(trace.emit(tensorop.SplatOp, leaf)).as_result(True) for leaf in block.args[:counted]]
            next_state, next_structure = _flatten_state(
                step(*counter, _rebuild_state(structure, state, block.args[counted:]))
            )
            if next_structure != structure:
                raise GaiaError("the body of a loop must return a state of the structure that it is given")
            dtypes = [_unify_dtypes(*pair, "a loop's state") for pair in zip(state, next_state, strict=True)]
            changes = [
                old is not None and old.is_weak and (old.dtype != dtype or not new.is_weak)
                for old, new, dtype in zip(state, next_state, dtypes, strict=True)
            ]
            if not any(changes):
                pairs = zip(next_state, dtypes, strict=True)
                trace.add(scf.YieldOp(*(cast(leaf, dtype).ssa for leaf, dtype in pairs if dtype is not None)))
                return block, state, structure
        block.drop_all_references()
        for index in np.flatnonzero(changes):
            state[index] = as_array(state[index], dtypes[index]).as_result(next_state[index].is_weak)


def _copy_if_mutable(leaf: Any) -> Any:
    is_mutable = not leaf.is_scalar if isinstance(leaf, Tracer) else is_array(leaf)
    return copy.deepcopy(leaf) if is_mutable else leaf


def fori_loop(start: Any, stop: Any, body: Callable[[Any, Any], Any], state: Any) -> Any:
    """`for i in range(start, stop): state = body(i, state)`. The bounds may be run-time values."""
    if (trace := active_trace()) is None:
        state = map_leaves(_copy_if_mutable, state)
        for counter in range(start, stop):
            state = body(counter, state)
        return state
    body = trace.require_pure(body)
    lower, upper, step = (_as_host_scalar(bound, I64) for bound in (start, stop, 1))
    block, initial, structure = _trace_loop_body(body, state, counted=True)
    loop = trace.add(scf.ForOp(lower, upper, step, _get_ssa_values(initial), block))
    return _rebuild_state(structure, initial, loop.results)


def while_loop(condition: Callable[[Any], Any], body: Callable[[Any], Any], state: Any) -> Any:
    """`while condition(state): state = body(state)`. The host waits for the condition in each round."""
    if (trace := active_trace()) is None:
        state = map_leaves(_copy_if_mutable, state)
        while condition(state):
            state = body(state)
        return state
    after, initial, structure = _trace_loop_body(trace.require_pure(body), state, counted=False)
    before = Block(arg_types=after.arg_types)
    with trace.enter_scope(before):
        current_state = _rebuild_state(structure, initial, before.args)
        predicate = _as_host_scalar(trace.require_pure(condition)(current_state), BOOL)
        trace.add(scf.ConditionOp(predicate, *_get_ssa_values(flatten(current_state)[0])))
    loop = trace.add(scf.WhileOp(_get_ssa_values(initial), after.arg_types, Region(before), Region(after)))
    return _rebuild_state(structure, initial, loop.results)


def cond(predicate: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], *operands: Any) -> Any:
    """`if_true(*operands) if predicate else if_false(*operands)`. Only the chosen branch runs."""
    trace = active_trace()
    if trace is None or not isinstance(predicate, Traced):
        return (if_true if predicate else if_false)(*map_leaves(_copy_if_mutable, operands))
    flag = _as_host_scalar(predicate, BOOL)
    blocks = Block(), Block()
    branches = []
    for block, function in zip(blocks, (if_true, if_false), strict=True):
        with trace.enter_scope(block):
            state, structure = _flatten_state(trace.require_pure(function)(*map_leaves(_copy_if_mutable, operands)))
            branches.append((state, _get_ssa_values(state), structure))
    (true_state, _, structure), (false_state, _, false_structure) = branches
    if false_structure != structure:
        raise GaiaError("the branches of cond must return the same structure")
    dtypes = [
        _unify_dtypes(*pair, "the results of both branches") for pair in zip(true_state, false_state, strict=True)
    ]
    for block, (_, values, _) in zip(blocks, branches, strict=True):
        with trace.enter_scope(block):
            pairs = zip(values, (dtype for dtype in dtypes if dtype is not None), strict=True)
            terminator = trace.add(scf.YieldOp(*(cast(Tracer.of(value), dtype).ssa for value, dtype in pairs)))
    results = trace.add(scf.IfOp(flag, terminator.operand_types, Region(blocks[0]), Region(blocks[1]))).results
    templates = [y if x is not None and x.is_weak else x for x, y in zip(true_state, false_state, strict=True)]
    return _rebuild_state(structure, templates, results)


def scan(body: Callable[[Any, Any], tuple[Any, Any]], state: Any, xs: Any = None, length: int | None = None) -> Any:
    """`for x in xs: state, y = body(state, x)`. Gives the last state, and the ys stacked along a new first axis."""
    lengths = {len(leaf) for leaf in flatten(xs)[0] if leaf is not None} | (set() if length is None else {length})
    if len(lengths) != 1:
        raise ValueError(f"scan needs one length, from xs or from `length`, not {sorted(lengths)}")
    count = operator.index(lengths.pop())

    def slice_inputs(index: Any) -> Any:
        return map_leaves(lambda leaf: None if leaf is None else _copy_if_mutable(leaf[index]), xs)

    if (trace := active_trace()) is None:
        return _scan_eagerly(body, map_leaves(_copy_if_mutable, state), map(slice_inputs, range(count)))
    body = trace.require_pure(body)
    outputs: list[Any] = []

    def infer_outputs(carried: Any) -> Any:
        """Trace the body on zeros to record the types of its outputs."""
        x = map_leaves(lambda leaf: None if leaf is None else full(leaf.shape[1:], 0, leaf.dtype).as_result(), xs)
        next_state, ys = body(carried, x)
        outputs[:] = _flatten_state(ys)
        return next_state

    def run_step(index: Any, carried: Any) -> Any:
        next_state, ys = body(carried[0], slice_inputs(index))
        for stack, y in zip(carried[1], flatten(ys)[0], strict=True):
            if stack is not None:
                stack[index] = y
        return next_state, carried[1]

    xs = map_leaves(lambda leaf: None if leaf is None else as_array(leaf), xs)
    block, promoted_state, structure = _trace_loop_body(infer_outputs, state, counted=False)
    block.drop_all_references()
    stacks = [None if y is None else full((count, *y.shape), 0, y.dtype) for y in outputs[0]]
    carried = map_leaves(_copy_if_mutable, unflatten(structure, promoted_state)), stacks
    state, stacks = fori_loop(0, count, run_step, carried) if count else carried
    return state, unflatten(outputs[1], stacks)


def _scan_eagerly(body: Callable[..., Any], state: Any, xs: Iterable[Any]) -> Any:
    rows = []
    structure = None
    for x in xs:
        state, ys = body(state, x)
        leaves, structure = flatten(map_leaves(_copy_if_mutable, ys))
        rows.append(leaves)
    stacks = [None if column[0] is None else np.stack(column) for column in zip(*rows, strict=True)]
    return state, unflatten(structure, stacks) if rows else np.empty(0)
