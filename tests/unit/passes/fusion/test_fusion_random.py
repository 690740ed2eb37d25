"""Random graphs give the same bits before and after each fusion pass. Their arithmetic is exact in any order."""

import random
from math import prod

import numpy as np
import pytest
from xdsl.context import Context
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Region

from gaia import interpreter
from gaia.dialects import tensorop
from gaia.dialects.elements import C128, I64, dtype_of, shape_of, size_of, tensor_type
from gaia.dialects.index import extent_of
from gaia.dialects.opnode import FusedOp
from gaia.dialects.parsing import parse_module, print_module
from gaia.dialects.verification import verify_module
from gaia.passes import ExpandClassesPass, FuseBarriersPass, FuseElementwisePass, TensorOpToOpNodePass
from gaia.passes.analysis.matmul import match_matmul
from gaia.passes.fusion import costs
from gaia.passes.fusion.report import fusion_plan
from gaia.passes.layout.reduction_splitter import ReductionRounds, ReductionSplit, ReductionSplitter

SHAPES = [(6, 20), (20, 6), (4, 6, 5), (120,), (18, 18), (2, 3, 24), (7, 1, 3), (2, 2, 2, 3), (19,)]


class RandomFusionProgram:
    """Each method that starts with `op_` adds one op on `x`, or gives None where it does not apply."""

    def __init__(self, seed):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.dtype = C128 if seed % 5 == 0 else I64
        self.block, self.arguments, self.indices = Block(), [], []
        self.values = [self.argument(self.random.choice(SHAPES))]
        kinds = [getattr(self, name) for name in dir(self) if name.startswith("op_")]
        favourites = [*self.random.sample(kinds, 5), self.op_binary, self.op_binary, self.op_normalize]
        for _ in range(self.random.randint(2, 24)):
            x = self.random.choice(self.values[-2:] if self.random.random() < 0.7 else self.values)
            if (value := self.random.choice(favourites)(x, shape_of(x))) is not None and 0 < size_of(value) < 2000:
                self.values.append(value)
        results = [self.values[-1], *(each for each in self.values if self.random.random() < 0.12)]
        self.block.add_op(func.ReturnOp(*results))
        types = (self.block.arg_types, [each.type for each in results])
        self.module = ModuleOp([func.FuncOp("main", types, Region(self.block))])

    def argument(self, shape, bound=None):
        array = self.numbers.integers(-(bound or 4), bound or 4, shape)
        if self.dtype == C128 and bound is None:
            array = array + 1j * self.numbers.integers(-4, 4, shape)
        self.arguments.append(np.asarray(array))
        if bound is not None:
            self.indices.append(self.arguments[-1])
        return self.block.insert_arg(tensor_type(shape, self.arguments[-1].dtype), len(self.block.args))

    def add(self, cls, *operands, **properties):
        self.block.add_op(op := cls.of(*operands, **properties))
        return op.results[0]

    def shaped(self, cls, x, shape):
        return self.add(cls, x, to=tensor_type(shape, dtype_of(x)))

    def like(self, shape):
        return self.random.choice([each for each in self.values if shape_of(each) == shape] or [self.argument(shape)])

    def axis(self, shape):
        return self.random.randrange(len(shape))

    def slices(self, shape):
        steps = [self.random.choice([1, 1, 1, 2, -1]) for _ in shape]
        starts = [
            self.random.choice([0, 0, size // 2]) if step > 0 else size for size, step in zip(shape, steps, strict=True)
        ]
        stops = [size if step > 0 else -size - 1 for size, step in zip(shape, steps, strict=True)]
        return {"starts": starts, "stops": stops, "steps": steps}

    def op_unary(self, x, shape):
        return self.add(tensorop.UnaryOp, x, operator="conj" if self.dtype == C128 else "abs")

    def op_binary(self, x, shape):
        operators = ["add", "sub"] if self.dtype == C128 else ["add", "mul", "max", "floordiv"]
        other = self.like(shape[self.random.choice([0, 0, 0, 1]) :])
        return self.add(tensorop.BinaryOp, x, other, operator=self.random.choice(operators))

    def op_reshape(self, x, shape):
        factors, rest = [], prod(shape)
        for _ in range(self.random.randrange(3)):
            factors.append(self.random.choice([each for each in range(1, rest + 1) if rest % each == 0]))
            rest //= factors[-1]
        return self.shaped(tensorop.ReshapeOp, x, (*factors, rest))

    def op_transpose(self, x, shape):
        return self.add(tensorop.TransposeOp, x, permutation=self.random.sample(range(len(shape)), len(shape)))

    def op_broadcast(self, x, shape):
        return self.shaped(tensorop.BroadcastOp, x, (self.random.choice([2, 5]), *shape))

    def op_slice(self, x, shape):
        return self.add(tensorop.SliceOp, x, **self.slices(shape))

    def op_update(self, x, shape):
        slices = self.slices(shape)
        value = self.like(shape_of(self.add(tensorop.SliceOp, x, **slices)))
        return self.add(tensorop.UpdateOp, x, value, **slices)

    def op_roll(self, x, shape):
        return self.add(tensorop.RollOp, x, shifts=[self.random.randrange(size) for size in shape])

    def op_pad(self, x, shape):
        fill = self.add(tensorop.ConstantOp, to=tensor_type((), self.dtype), kind=self.random.choice(["zeros", "ones"]))
        before, after = ([self.random.randrange(3) for _ in shape] for _ in range(2))
        return self.add(tensorop.PadOp, x, fill, before=before, after=after)

    def op_concat(self, x, shape):
        pieces = [x, *(self.like(shape) for _ in range(self.random.randint(1, 2)))]
        return self.add(tensorop.ConcatOp, *pieces, axis=self.axis(shape)) if shape else None

    def op_reduce(self, x, shape):
        if not shape:
            return None
        axes = sorted(self.random.sample(range(len(shape)), self.random.randint(1, min(len(shape), 2))))
        combiner = "sum" if self.dtype == C128 else self.random.choice(["sum", "max", "argmax"])
        return self.add(tensorop.ReduceOp, x, axes=axes, combiner=combiner)

    def op_normalize(self, x, shape):
        if not shape:
            return None
        axis = self.random.choice([len(shape) - 1, self.axis(shape)])
        total = self.add(tensorop.ReduceOp, x, axes=[axis], combiner="sum")
        kept = self.shaped(tensorop.ReshapeOp, total, (*shape[:axis], 1, *shape[axis + 1 :]))
        return self.add(tensorop.BinaryOp, self.like(shape), kept, operator="sub")

    def op_scan(self, x, shape):
        combiner = "sum" if self.dtype == C128 else self.random.choice(["sum", "max"])
        return self.add(tensorop.ScanOp, x, axis=self.axis(shape), combiner=combiner) if shape else None

    def op_matmul(self, x, shape):
        if len(shape) != 2 or self.dtype == C128:
            return None
        return self.add(tensorop.MatMulOp, x, self.like((shape[1], self.random.choice(shape))))

    def op_gather(self, x, shape):
        if not shape:
            return None
        axis = self.axis(shape)
        return self.add(tensorop.GatherOp, x, self.argument(shape[axis : axis + 1], shape[axis]), axis=axis)

    def op_sort(self, x, shape):
        if not shape or self.dtype == C128 or prod(shape) > 150:
            return None
        return self.add(tensorop.ArgsortOp, x, axis=self.axis(shape))

    def op_convolve(self, x, shape):
        if len(shape) != 3 or self.dtype == C128:
            return None
        return self.add(tensorop.ConvOp, x, self.argument((4, shape[1], 3)), padding=[1, 1])

    def op_scatter(self, x, shape):
        if not shape:
            return None
        indices, mode = self.argument(shape[:1], shape[0]), self.random.choice(["add", "set"])
        return self.add(tensorop.ScatterOp, self.like(shape), indices, x, axis=0, mode=mode)


def split_every_row(module, choose):
    for node in [op for op in module.walk() if isinstance(op, FusedOp) and op.reduction_axes]:
        if (rounds := ReductionRounds(node)).is_splittable:
            axis = choose.randrange(len(node.reduction_axes))
            cut = ReductionSplit(
                axis, choose.randint(1, extent_of(node.reduction_axes[axis]) - 1), choose.random() < 0.5
            )
            order = choose.sample(node.parallel_axes, len(node.parallel_axes))
            ReductionSplitter(node, cut, match_matmul(node) is not None, order).replace_node(rounds)


def check(seed):
    program = RandomFusionProgram(seed)
    module = program.module
    expected = interpreter.run(module, *program.arguments)
    reports = fusion_plan(module, "sm_90a")

    def same():
        verify_module(module)
        for found, wanted in zip(interpreter.run(module, *program.arguments), expected, strict=True):
            np.testing.assert_array_equal(found, wanted)

    for each in (TensorOpToOpNodePass(), FuseElementwisePass(), ExpandClassesPass()):
        each.apply(Context(), module)
    same()
    FuseBarriersPass("sm_90a").apply(Context(), module)
    same()
    assert len(reports) == sum(isinstance(op, FusedOp) for op in module.walk())
    module = parse_module(print_module(module))
    split_every_row(module, program.random)
    same()
    FuseBarriersPass("opencl-cpu").apply(Context(), module)
    same()


@pytest.mark.sampled(one_in=4)
@pytest.mark.parametrize("seed", range(100))
def test_fusion_keeps_results(seed):
    check(seed)


@pytest.mark.sampled(one_in=4)
@pytest.mark.parametrize("seed", range(40))
def test_fusion_keeps_every_check(seed):
    programs = map(RandomFusionProgram, range(seed * 1000, seed * 1000 + 1000))
    program = next(each for each in programs if each.indices)
    indices = program.random.choice(program.indices)
    indices[program.random.randrange(len(indices))] = 10**6

    def raises():
        try:
            interpreter.run(program.module, *program.arguments)
        except IndexError:
            return True
        return False

    for each in (TensorOpToOpNodePass(), FuseElementwisePass(), ExpandClassesPass()):
        each.apply(Context(), program.module)
    before = raises()
    FuseBarriersPass("sm_90a").apply(Context(), program.module)
    assert raises() == before


@pytest.mark.sampled(one_in=4)
@pytest.mark.parametrize("seed", range(100, 160))
def test_fusion_keeps_results_where_storing_is_cheap(seed, monkeypatch):
    """Small tensors are mostly recomputed. With these prices they are stored and joined, as large ones are."""
    for name, value in {
        "LAUNCH_INSTRUCTIONS": 0,
        "INSTRUCTIONS_PER_BYTE": seed % 2,
        "MAX_SERIAL_REDUCTION_LENGTH": 2,
        "MAX_BODY_OPS": 20 + seed % 3 * 100,
    }.items():
        monkeypatch.setattr(costs, name, value)
    check(seed)
