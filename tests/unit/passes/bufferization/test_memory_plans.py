"""Random host functions over a few fixed kernels, against the same steps in NumPy.

The kernels are written at the `kernel` tier, so no fusion hides a buffer from the planner.
"""

import itertools
import random

import numpy as np
import pytest

import gaia

TENSOR = "tensor<4xi32>"
KERNELS = """
kernel.func @mix grid = [1] group = [1] outputs = 1 (%a: memref<4xi32>, %b: memref<4xi32>, %out: memref<4xi32>) {
  %zero = kernel.literal 0 : i32
  %x = kernel.load %a, %zero : vector<4xi32>
  %y = kernel.load %b, %zero : vector<4xi32>
  %twice = kernel.apply add %x, %x
  %sum = kernel.apply add %twice, %y
  kernel.store %sum, %out, %zero
}
kernel.func @swap grid = [1] group = [1] outputs = 1 (%a: memref<4xi32>, %out: memref<4xi32>) {
  %zero = kernel.literal 0 : i32
  %two = kernel.literal 2 : i32
  %low = kernel.load %a, %zero : vector<2xi32>
  kernel.store %low, %out, %two
  %high = kernel.load %a, %two : vector<2xi32>
  kernel.store %high, %out, %zero
}
kernel.func @poke grid = [1] group = [1] outputs = 1 (%a: memref<4xi32>, %out: memref<4xi32>) {
  %zero = kernel.literal 0 : i32
  %one = kernel.literal 1 : i32
  %x = kernel.load %a, %zero : i32
  kernel.store %x, %out, %one
  %y = kernel.load %a, %one : i32
  kernel.store %y, %out, %zero
}
kernel.func @below grid = [1] group = [1] outputs = 2 (%n: memref<i32>, %next: memref<i32>, %more: memref<i1>) {
  %zero = kernel.literal 0 : i32
  %one = kernel.literal 1 : i32
  %x = kernel.load %n, %zero : i32
  %less = kernel.apply sub %x, %one
  kernel.store %less, %next, %zero
  %positive = kernel.apply gt %x, %zero
  kernel.store %positive, %more, %zero
}
"""


class Generator:
    """Writes IR, and beside it Python that computes the same thing."""

    def __init__(self, seed):
        self.random, self.numbers = random.Random(seed), itertools.count()
        self.ir, self.python, self.depth = [], [], 1

    def fresh(self, count=1):
        return [f"t{next(self.numbers)}" for _ in range(count)]

    def emit(self, ir, *python):
        self.ir.append(ir)
        self.python += ["    " * self.depth + line for line in python]

    def pick(self, scope, count):
        return [scope[-1 - min(int(self.random.expovariate(0.4)), len(scope) - 1)] for _ in range(count)]

    def block(self, scope, steps):
        scope = list(scope)
        for _ in range(steps):
            kinds = [self.mix, self.swap, self.poke] * 2 + [self.constant]
            scope += self.random.choice(kinds + [self.for_, self.while_, self.if_] * (self.depth < 3))(scope)
        return scope

    def mix(self, scope):
        (r,), (a, b) = self.fresh(), self.pick(scope, 2)
        self.emit(f"%{r} = domain.call @mix %{a}, %{b} reuses = [0, 0, 1, 0] : {TENSOR}", f"{r} = 2 * {a} + {b}")
        return [r]

    def swap(self, scope):
        (r,), (a,) = self.fresh(), self.pick(scope, 1)
        self.emit(f"%{r} = domain.call @swap %{a} : {TENSOR}", f"{r} = np.roll({a}, 2)")
        return [r]

    def poke(self, scope):
        (r,), (a, b) = self.fresh(), self.pick(scope, 2)
        ir = f"%{r} = domain.call @poke %{a}, %{b} initialized = [0] : {TENSOR}"
        self.emit(ir, f"{r} = np.concatenate([{a}[1::-1], {b}[2:]])")
        return [r]

    def constant(self, scope):
        (r,), values = self.fresh(), [self.random.randrange(99) for _ in range(4)]
        self.emit(f"%{r} = tensorop.constant dense {values} : {TENSOR}", f"{r} = np.array({values}, np.int32)")
        return [r]

    def region(self, scope, targets, terminator="scf.yield", extra=("", "")):
        self.depth += 1
        values = self.pick(self.block(scope, self.random.randrange(4)), len(targets))
        ir = f"{terminator} {extra[0]}{names(values)} : {extra[1]}{types(values)}"
        self.emit(ir, f"{', '.join(targets)}, = {', '.join(values)},")
        self.depth -= 1

    def loop_names(self, scope):
        count = self.random.randint(1, 3)
        results, state, inits = self.fresh(count), self.fresh(count), self.pick(scope, count)
        self.emit("", f"{', '.join(state)}, = {', '.join(inits)},")
        return results, state, ", ".join(f"%{a} = %{b}" for a, b in zip(state, inits, strict=True))

    def for_(self, scope):
        (results, state, bound), trips, (i,) = self.loop_names(scope), self.random.randrange(4), self.fresh()
        header = f"scf.for %{i} = %c0 to %c{trips} step %c1 iter_args({bound}) -> ({types(state)}) : i64 {{"
        self.emit(f"{names(results)} = {header}", f"for _ in range({trips}):")
        self.region(scope + state, state)
        self.emit("}", f"{', '.join(results)}, = {', '.join(state)},")
        return results

    def while_(self, scope):
        results, state, bound = self.loop_names(scope)
        (n, less, more, go, left, end), passed = self.fresh(6), self.fresh(len(state))
        carried = f"tensor<i32>, {types(state)}"
        header = f"scf.while (%{n} = %trips, {bound}) : ({carried}) -> ({carried}) {{"
        self.emit(f"%{end}, {names(results)} = {header}", f"for {n} in range(trips, -1, -1):")
        self.emit(f"%{less}, %{more} = domain.call @below %{n} : tensor<i32>, tensor<i1>")
        self.emit(f"%{go} = tensorop.item %{more}")
        self.region(scope + state, passed, f"scf.condition(%{go})", (f"%{less}, ", "tensor<i32>, "))
        arguments = ", ".join(f"%{each}: {TENSOR}" for each in passed)
        self.emit(f"}} do {{\n^body(%{left}: tensor<i32>, {arguments}):", f"    if not {n}: break")
        self.region(scope + passed, state, extra=(f"%{left}, ", "tensor<i32>, "))
        self.emit("}", f"{', '.join(results)}, = {', '.join(passed)},")
        return results

    def if_(self, scope):
        results = self.fresh(self.random.randint(1, 2))
        self.emit(f"{names(results)} = scf.if %flag -> ({types(results)}) {{", "if flag:")
        self.region(scope, results)
        self.emit("} else {", "else:")
        self.region(scope, results)
        self.emit("}")
        return results

    def program(self):
        arguments, updated = self.fresh(3), self.random.sample(range(3), self.random.randrange(4))
        for number in range(4):
            self.emit(f"%c{number} = arith.constant {number} : i64")
        values = self.pick(self.block(arguments, self.random.randrange(7)), self.random.randint(1, 3) + len(updated))
        self.emit(f"return {names(values)} : {types(values)}", f"return {', '.join(values)},")
        updates = f"attributes {{gaia.updates = array<i64: {str(updated)[1:-1]}>}}" if updated else ""
        parameters = ", ".join(f"%{each}: {TENSOR}" for each in arguments)
        header = f"func.func @main({parameters}, %flag: i1, %trips: tensor<i32>) -> ({types(values)}) {updates} {{"
        namespace = {"np": np}
        exec("\n".join([f"def oracle({', '.join(arguments)}, flag, trips):", *self.python]), namespace)
        return "\n".join([KERNELS, header, *self.ir, "}"]), namespace["oracle"], updated


def names(values):
    return ", ".join(f"%{each}" for each in values)


def types(values):
    return ", ".join([TENSOR] * len(values))


def check_random_program(seed, device):
    text, oracle, updated = Generator(seed).program()
    program = gaia.compile(text, device)
    for flag, trips in itertools.product((False, True), np.arange(3, dtype=np.int32)):
        arguments = list(np.random.default_rng(seed).integers(-999, 999, (3, 4), np.int32))
        expected, after = oracle(*(each.copy() for each in arguments), flag, trips), [each.copy() for each in arguments]
        count = len(expected) - len(updated)
        for number, contents in zip(updated, expected[count:], strict=True):
            after[number] = contents
        results = program.launcher(*arguments, flag, trips)(*arguments, flag, trips)
        np.testing.assert_array_equal([*results, *arguments], [*expected[:count], *after], text)
        assert not any(np.shares_memory(a, b) for a, b in itertools.combinations([*results, *arguments], 2))


@pytest.mark.sampled(one_in=4)
@pytest.mark.parametrize("seed", range(40))
def test_random_host_function(compiled_device, seed):
    check_random_program(seed, compiled_device)
