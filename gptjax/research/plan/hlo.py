"""Reads a compiled program from the text that XLA prints for it."""

import dataclasses
import math
import re
from typing import NamedTuple

_HEADER = re.compile(r"(ENTRY )?%(\S+) .*\{$")
_INSTRUCTION = re.compile(r"\s+(ROOT )?%(\S+) = (.+?) ([a-z-]+)\((.*?)\)(, .*)?$")
_ARRAY = re.compile(r"\b(pred|[a-z]+\d\w*)\[([\d,]*)\]")
_NAME = re.compile(r"%([\w.-]+)")


class Array(NamedTuple):
    dtype: str
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        bits = re.search(r"\d+", self.dtype)
        return self.size * int(bits[0] if bits else 8) // 8


@dataclasses.dataclass(eq=False)
class Instruction:
    opcode: str
    results: list[Array]  # Those of a tuple, flattened.
    operands: list["Instruction"] = dataclasses.field(repr=False)
    attributes: str
    called: list["Computation"] = dataclasses.field(repr=False)
    users: list["Instruction"] = dataclasses.field(default_factory=list, repr=False)

    @property
    def bytes(self) -> int:
        return sum(array.bytes for array in self.results)

    def find(self, pattern: str) -> str:
        """The pattern's group in the attributes, or nothing."""
        match = re.search(pattern, self.attributes)
        return match[1] if match else ""


@dataclasses.dataclass(eq=False)
class Computation:
    instructions: list[Instruction] = dataclasses.field(default_factory=list)
    parameters: dict[int, Instruction] = dataclasses.field(default_factory=dict)
    root: Instruction = dataclasses.field(init=False)


def parse(text: str) -> Computation:
    """The entry computation. XLA prints each computation and each instruction before its first use."""
    computations: dict[str, Computation] = {}
    named: dict[str, Instruction] = {}
    entry = current = Computation()
    for line in text.splitlines():
        if header := _HEADER.match(line):
            computations[header[2]] = current = Computation()
            entry = current if header[1] else entry
        elif match := _INSTRUCTION.match(line):
            root, name, types, opcode, arguments, attributes = match.groups("")
            results = [Array(t, tuple(map(int, filter(None, dims.split(","))))) for t, dims in _ARRAY.findall(types)]
            operands = [named[operand] for operand in _NAME.findall(arguments)]
            called = [computations[other] for other in _NAME.findall(attributes) if other in computations]
            named[name] = instruction = Instruction(opcode, results, operands, attributes, called)
            current.instructions.append(instruction)
            for operand in operands:
                operand.users.append(instruction)
            if opcode == "parameter":
                current.parameters[int(arguments)] = instruction
            if root:
                current.root = instruction
    return entry
