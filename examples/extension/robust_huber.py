"""Adds the op `robust.huber`, with its own canonicalization, interpretation, decomposition and GPU schedule."""

from math import ceil, prod

import numpy as np
from xdsl.dialects.builtin import FloatAttr, TensorType
from xdsl.irdl import irdl_op_definition, operand_def, prop_def, result_def, traits_def
from xdsl.pattern_rewriter import RewritePattern, op_type_rewrite_pattern
from xdsl.traits import HasCanonicalizationPatternsTrait, Pure

from gaia.dialects.domain.layout import Layout, thread_digit
from gaia.dialects.elements import dtype_of, kind
from gaia.dialects.errors import require
from gaia.dialects.index import delinearize, extent_of, less_than
from gaia.dialects.operation import Op
from gaia.dialects.tensorop import UnaryOp
from gaia.interpreter import register_interpretation
from gaia.passes.decomposition import register_decomposition
from gaia.passes.scheduling import LaunchConfig, ScheduleRule, TargetKind, TileBody, register_schedule

THREAD_COUNT = 96


class HuberCanonicalization(HasCanonicalizationPatternsTrait):
    @classmethod
    def get_canonicalization_patterns(cls):
        return (DropOperandSign(),)


@irdl_op_definition
class HuberOp(Op):
    """The Huber loss of each element: quadratic up to a magnitude of `delta`, and linear beyond it."""

    name = "robust.huber"

    input = operand_def(TensorType)
    delta = prop_def(FloatAttr)
    result = result_def(TensorType)
    traits = traits_def(Pure(), HuberCanonicalization())

    def infer(self):
        require(kind(dtype_of(self.input)) == "f", f"input must have float elements, not {dtype_of(self.input)}")
        require(self.delta.value.data > 0, f"delta must be positive, not {self.delta.value.data}")
        return self.input.type


class DropOperandSign(RewritePattern):
    """`huber(neg(x)) -> huber(x)`, and the same for `abs`: the loss is an even function."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: HuberOp, rewriter):
        producer = op.input.owner
        is_sign_op = isinstance(producer, UnaryOp) and producer.operator.data in ("neg", "abs")
        if is_sign_op and producer.input.type == op.input.type:  # The `abs` of a complex number must stay.
            rewriter.replace(op, HuberOp.of(producer.input, delta=op.delta, location=op.location))


@register_interpretation(HuberOp)
def evaluate_huber(op, x):
    delta = op.delta.value.data
    return np.where(np.abs(x) <= delta, x * x / 2, delta * (np.abs(x) - delta / 2))


@register_decomposition(HuberOp)
def decompose_huber(emitter, op):
    delta = op.delta.value.data

    def emit_element(builder, point):
        x = builder.emit_load(op.input, point)
        return (abs(x) <= delta).select(x * x / 2, (abs(x) - delta / 2) * delta)

    return emitter.emit_result(emit_element)


def choose_thread_count(accesses, target, candidate_index):
    """Match the elementwise kernels that a `robust.huber` was fused into. None leaves a node to the other rules."""
    node = accesses.node
    return THREAD_COUNT if "huber" in node.member_names and node.is_map and not node.first_shift else None


def emit_huber_kernel(kernel, thread_count):
    """Give each thread one iteration point, in row-major order."""
    axes = kernel.node.parallel_axes
    extents = [extent_of(axis) for axis in axes]
    workgroup_count = ceil(prod(extents) / thread_count)
    workgroup_index = kernel.builder.emit_workgroup_id(workgroup_count)
    thread_index = kernel.builder.emit_iota(Layout.of([thread_digit(thread_count)]), -1)
    index = workgroup_index * thread_count + thread_index
    point = dict(zip(axes, delinearize(index, extents), strict=True))
    TileBody(kernel, point, [(axes, less_than(index, prod(extents)))]).emit_outputs()
    return LaunchConfig(workgroup_count, thread_count)


register_schedule(ScheduleRule("huber", choose_thread_count, emit_huber_kernel), TargetKind.GPU)
