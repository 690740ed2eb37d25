"""Control flow of a workgroup: loops, conditionals, barriers and multistage pipelines."""

from __future__ import annotations

from abc import ABC
from collections.abc import Sequence
from typing import ClassVar

from xdsl.dialects.builtin import IntegerAttr, MemRefType, StringAttr
from xdsl.ir import Block, Operation, SSAValue
from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    prop_def,
    region_def,
    result_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.traits import IsTerminator, Pure

from gaia.dialects.domain.layout import Layout, get_common_layout
from gaia.dialects.domain.memory import is_shared
from gaia.dialects.domain.tiles import CollectiveOp
from gaia.dialects.elements import shape_of
from gaia.dialects.errors import require
from gaia.dialects.index import bounded_type, extent_of
from gaia.dialects.operation import AccessOp, Op, Types, check_early_exit, check_region, get_int


@irdl_op_definition
class YieldOp(Op):
    """Yields the next state from a region."""

    name = "domain.yield"

    state = var_operand_def()
    traits = traits_def(IsTerminator())


class ControlOp(AccessOp, ABC):
    """Carries a state through its regions. The operands are the initial state, and then the symbols of the access."""

    arguments = var_operand_def()
    final = var_result_def()

    @property
    def initial(self) -> Sequence[SSAValue]:
        return self.operands[: len(self.operands) - len(self.access.data.variables)]

    @property
    def symbols(self) -> Sequence[SSAValue]:
        return self.operands[len(self.initial) :]

    @property
    def divergence(self) -> Layout:
        """The layout of the symbols. Threads that it distinguishes may diverge."""
        return get_common_layout(self.symbols)

    def check_control(self, rank: int, block: Block, counter_count: int) -> Types:
        """Checks that the access has `rank` indices, and `block` takes `counter_count` counters before the state.

        Returns the types of the state.
        """
        self.check_access(self.symbols, rank)
        require(
            self.divergence.register_count == 1, "control flow needs one value in each thread", layout=self.divergence
        )
        require(
            len(block.args) >= counter_count, f"the region must take {counter_count} counters", arguments=block.args
        )
        types = [value.type for value in self.initial]
        counter_types = [bounded_type(extent_of(counter)) for counter in block.args[:counter_count]]
        check_region(block, [*counter_types, *types], types)
        return types

    def check_trip_count(self, counter: SSAValue) -> None:
        require(not self.access.data.guards, "a count has no guards", guards=self.access.data.guards)
        max_trip_count = self.access.data.indices[0].high
        require(
            max_trip_count <= extent_of(counter),
            f"the counter must be able to take {max_trip_count} values",
            counter=counter,
        )


@irdl_op_definition
class ForOp(ControlOp):
    """A loop whose trip count is the index expression. The block takes the counter and the state.

    `settles` allows an early exit, as in `opnode.loop`: a thread stops once the first value of the state is true in all
    of its elements.
    """

    name = "domain.for"

    unroll = opt_prop_def(IntegerAttr)
    settles = opt_prop_def(IntegerAttr)
    body = region_def("single_block")

    def infer(self) -> Types:
        types = self.check_control(1, self.body.block, counter_count=1)
        self.check_trip_count(self.body.block.args[0])
        require(get_int(self.unroll, 1) >= 1, "the unroll factor must be positive", unroll=get_int(self.unroll, 1))
        check_early_exit(self.settles, self.initial)
        for op in self.body.walk() if self.settles else ():
            require(not isinstance(op, CollectiveOp), "a loop that settles cannot contain a collective op", op=op.name)
        return types


@irdl_op_definition
class WhenOp(ControlOp):
    """A conditional: runs its body if the guards hold, and otherwise forwards the state.

    `relay` allows a ping-pong schedule: no execution of the body depends on another. A target with warp specialization
    may then launch twice the consumer warpgroups and alternate executions between them, so that one's epilogue overlaps
    the other's main loop.
    """

    name = "domain.when"

    relay = opt_prop_def(IntegerAttr)
    body = region_def("single_block")

    def infer(self) -> Types:
        require(
            not (self.relay and (self.operands or self.access.data.guards)),
            "a relay has no state and no guards",
            operands=self.operands,
            guards=self.access.data.guards,
        )
        return self.check_control(0, self.body.block, counter_count=0)


@irdl_op_definition
class PipelineOp(ControlOp, CollectiveOp):
    """A multistage pipeline: a loop whose producer, `loader`, fills stages in shared memory ahead of `compute`.

    Both regions take the iteration and its stage index; `compute` also takes the state, and sees all that the producer
    copied for that iteration. Targets with TMA use warp specialization: the producer is its own warp, and the lowering
    derives the mbarriers and phases. `in_flight` limits the iterations whose copies that warp has outstanding.
    """

    name = "domain.pipeline"

    in_flight = opt_prop_def(IntegerAttr)
    loader = region_def("single_block")
    compute = region_def("single_block")

    @property
    def stage_count(self) -> int:
        return extent_of(self.compute.block.args[1])

    def infer(self) -> Types:
        types = self.check_control(1, self.compute.block, counter_count=2)
        self.check_trip_count(self.compute.block.args[0])
        require(not self.divergence.axes, "a pipeline has the same count in every thread", layout=self.divergence)
        count = get_int(self.in_flight, 1)
        require(1 <= count <= self.stage_count, f"from 1 to {self.stage_count} steps can be in flight", in_flight=count)
        check_region(self.loader.block, self.compute.block.arg_types[:2], ())
        return types


class StageBufferOp(CollectiveOp, ABC):
    """An op on a shared multistage buffer [stages, rows, columns], whose stages are acquired and released in order."""

    buffer = operand_def(MemRefType)

    @property
    def stage_count(self) -> int:
        return shape_of(self.buffer)[0]

    def infer(self) -> Types:
        is_valid = is_shared(self.buffer) and len(shape_of(self.buffer)) == 3
        require(is_valid, "a pipeline buffer is a shared [stages, rows, columns]", buffer=self.buffer)
        return ()


@irdl_op_definition
class FillOp(StageBufferOp):
    """Acquires a pipeline stage: waits until the producer, `loader`, has filled the next one, and returns its index.

    The region takes that index too. This is for loops that hold a stage longer than one iteration. A producer warp runs
    ahead as far as stages have been released. Without one, the workgroup issues the copies and waits for them.
    """

    name = "domain.fill"

    slot = result_def()
    loader = region_def("single_block")

    def infer(self) -> Types:
        super().infer()
        check_region(self.loader.block, [bounded_type(self.stage_count)], ())
        return bounded_type(self.stage_count)


@irdl_op_definition
class ReleaseOp(StageBufferOp):
    """Releases the oldest acquired pipeline stage of `buffer` to the producer."""

    name = "domain.release"


@irdl_op_definition
class TurnOp(CollectiveOp):
    """An ordered section: from `begin` to `end`, warpgroups run one at a time.

    One warpgroup's MMAs then overlap the others' arithmetic. It changes no result. Only `domain.mma` and pure ops may
    be in the section.
    """

    name = "domain.turn"
    MNEMONIC: ClassVar = "edge"
    CHOICES: ClassVar = {"edge": ["begin", "end"]}

    edge = prop_def(StringAttr)

    def verify_(self) -> None:
        super().verify_()
        is_begin = self.edge.data == "begin"
        op: Operation = self
        while (neighbour := op.next_op if is_begin else op.prev_op) and not isinstance(neighbour, TurnOp):
            is_local = neighbour.has_trait(Pure) or neighbour.name == "domain.mma"
            require(is_local or neighbour.has_trait(IsTerminator), f"{neighbour.name} cannot stand in a turn")
            op = neighbour
        require(
            isinstance(neighbour, TurnOp) and neighbour.edge != self.edge,
            "a turn begins and ends in one block",
            unmatched=self.edge.data,
        )


@irdl_op_definition
class BarrierOp(CollectiveOp):
    """Synchronizes the workgroup. Stores before it are visible to all threads after it."""

    name = "domain.barrier"
