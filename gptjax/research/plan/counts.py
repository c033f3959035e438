"""Counts the arithmetic and the traffic of a program that XLA has compiled for a GPU. These are not timings."""

import dataclasses
import math
import re
from collections.abc import Iterator
from typing import Literal

from gptjax.research.plan.hlo import Computation, Instruction, parse

_FREE = ("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "partition-id", "replica-id", "opt-barrier")
_COLLECTIVES = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-")
_SLICES = ("slice", "dynamic-slice", "gather")


@dataclasses.dataclass(frozen=True)
class Kernel:
    """`flops` and `bytes` cover all of its `runs`. An exchange's bytes are those that the device hands over."""

    kind: Literal["product", "attention", "exchange", "other"]
    instruction: Instruction
    runs: int
    flops: int
    bytes: int

    @property
    def source(self) -> str:
        """Where in the traced function it comes from."""
        return self.instruction.find(r'op_name="([^"]*)"')


class UnknownTrips(Exception):
    """The program has a loop whose length depends on the data."""


def kernels(text: str) -> list[Kernel]:
    """What one device runs, given `Compiled.as_text()`. Of a choice's branches, the one that moves most counts."""
    return list(_walk(parse(text), 1))


def totals(program: list[Kernel]) -> dict[str, int]:
    return {
        "product_flops": sum(kernel.flops for kernel in program if kernel.kind == "product"),
        "attention_flops": sum(kernel.flops for kernel in program if kernel.kind == "attention"),
        "bytes_outside_products": sum(kernel.bytes for kernel in program if kernel.kind == "other"),
        "bytes_exchanged": sum(kernel.bytes for kernel in program if kernel.kind == "exchange"),
    }


def _walk(computation: Computation, runs: int) -> Iterator[Kernel]:
    for instruction in computation.instructions:
        opcode = instruction.opcode
        if opcode == "while":
            if not (trips := instruction.find(r'"known_trip_count":\{"n":"(\d+)"')):
                raise UnknownTrips
            for part in instruction.called:
                yield from _walk(part, runs * int(trips))
        elif opcode == "conditional":
            branches = [list(_walk(branch, runs)) for branch in instruction.called]
            yield from max(branches, key=lambda branch: sum(kernel.bytes for kernel in branch))
        elif opcode in ("call", "async-start"):
            yield from _walk(instruction.called[0], runs)
        elif opcode not in _FREE and not opcode.endswith("-done"):
            yield _kernel(instruction, runs)


def _kernel(instruction: Instruction, runs: int) -> Kernel:
    target = instruction.find(r'custom_call_target="([^"]*)"')
    if instruction.opcode.startswith(_COLLECTIVES):
        return Kernel("exchange", instruction, runs, 0, runs * sum(operand.bytes for operand in instruction.operands))
    moved = runs * _bytes(instruction)
    if target.startswith("__cudnn$fmha"):
        # Two products forward and four backward, over the whole square, as in `flops_per_token`.
        square = instruction.find(r'"intermediate_tensor_shape":.*?"dimensions": ?\[(.*?)\]')
        flops = 2 * math.prod(map(int, re.findall(r"\d+", square))) * instruction.operands[0].results[0].shape[-1]
        return Kernel("attention", instruction, runs, runs * flops * (4 if "Backward" in target else 2), moved)
    flops = _product_flops(instruction)
    return Kernel("product" if flops else "other", instruction, runs, runs * flops, moved)


def _product_flops(instruction: Instruction) -> int:
    """Of a `dot`, of a call to cuBLAS, or of those in a fusion."""
    if instruction.opcode == "dot" or "gemm_backend_config" in instruction.attributes:
        axes = re.findall(r"\d+", instruction.find(r'lhs_contracting_dim\w+"?[=:] ?[\[{](.*?)[\]}]'))
        left = instruction.operands[0].results[0]
        return 2 * instruction.results[0].size * math.prod(left.shape[int(axis)] for axis in axes)
    return sum(_product_flops(inner) for called in instruction.called for inner in called.instructions)


def _bytes(instruction: Instruction) -> int:
    """What a kernel reads and writes."""
    if not instruction.opcode.startswith("fusion"):
        return _written(instruction) + sum(_taken(operand, instruction) for operand in set(instruction.operands))
    fused = instruction.called[0]
    return _written(fused.root) + sum(map(_read, fused.parameters.values()))


def _read(array: Instruction) -> int:
    return min(array.bytes, sum(_taken(array, user) for user in set(array.users)) if array.users else array.bytes)


def _taken(array: Instruction, user: Instruction) -> int:
    """A slice reads only what it takes, and an update in place only what it adds to."""
    if user.opcode == "bitcast":
        return _read(user)
    if array is user.operands[0]:
        if user.opcode in _SLICES:
            return user.bytes
        if user.opcode in ("dynamic-update-slice", "scatter"):
            return _written(user) * (user.opcode == "scatter")
    return array.bytes


def _written(result: Instruction) -> int:
    if result.opcode in ("tuple", "bitcast"):
        return sum(map(_written, result.operands))
    if result.opcode == "dynamic-update-slice":
        return result.operands[1].bytes
    return result.operands[-1].bytes if result.opcode == "scatter" else result.bytes
