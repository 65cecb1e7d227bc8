"""A roofline model of an H100, applied to the text of a program that XLA has compiled for one.

A launch takes as long as the slower of its arithmetic and its memory traffic, and launches never overlap. No GPU has
checked it. It sees no cache, no skipped tiles and no waiting inside a kernel, so its figures are estimates.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

BYTES_A_SECOND = {"memory": 2.7e12, "link": 3.5e11}
FLOPS = {"16-bit": 6.5e14, "tf32": 3e14, "float32": 4.5e13, "attention": 3.5e14}
SHORTEST_LAUNCH, HOST_ROUND_TRIP = 2.5e-6, 1.5e-5

_BOOKKEEPING = (
    "parameter",
    "constant",
    "tuple",
    "get-tuple-element",
    "bitcast",
    "after-all",
    "partition-id",
    "opt-barrier",
)
_COLLECTIVE = re.compile("all-(gather|reduce|to-all)|reduce-scatter|collective-permute")
_ARRAY = re.compile(r"([a-z]+)(\d*)\w*\[([\d,]*)\]")
_HEADING = re.compile(r"(?P<entry>ENTRY )?%(?P<name>\S+) \(.*\{")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(,.*)?")


class Cost(NamedTuple):
    sort: str
    source: str  # The operation in JAX that it came from.
    launches: float
    seconds: float


@dataclass
class Instruction:
    result: str
    opcode: str
    inputs: list["Instruction"]
    details: str
    readers: list["Instruction"]

    @property
    def bytes(self) -> int:
        return sum(_count(sizes) * int(bits or 8) // 8 for _, bits, sizes in _ARRAY.findall(self.result))

    @property
    def shape(self) -> list[int]:
        """That of the first array in its result."""
        found = _ARRAY.search(self.result)
        return _numbers(found[3]) if found else []

    @property
    def finished(self) -> "Instruction":
        """What holds the result. An asynchronous start also holds its inputs."""
        return next((reader for reader in self.readers if reader.opcode.endswith("-done")), self)

    def detail(self, pattern: str) -> str:
        found = re.search(pattern, self.details)
        return found[1] if found else ""


def _numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]


def _count(sizes: str) -> int:
    return math.prod(_numbers(sizes))


def _computations(text: str) -> dict[str, list[Instruction]]:
    """Each one's instructions, with the root last. The entry is named ""."""
    computations: dict[str, list[Instruction]] = {}
    for line in text.splitlines():
        if heading := _HEADING.fullmatch(line):
            known: dict[str, Instruction] = {}
            body = computations["" if heading["entry"] else heading["name"]] = []
        elif parts := _INSTRUCTION.fullmatch(line):
            name, result, opcode, operands, details = parts.groups("")
            inputs = [known[operand] for operand in re.findall(r"%([\w.\-]+)", operands)]
            body.append(known.setdefault(name, Instruction(result, opcode, inputs, details, [])))
            for operand in inputs:
                operand.readers.append(known[name])
    return computations


def _bytes_read(array: Instruction) -> int:
    """Within a fusion, an array that is only sliced is read in part, and one that is updated in place not at all."""
    total = 0
    for reader in array.readers:
        opcode = reader.opcode if reader.inputs[0] is array else "any other use"
        if opcode == "bitcast":
            total += _bytes_read(reader)
        elif opcode in ("slice", "dynamic-slice", "gather"):
            total += reader.bytes
        elif opcode != "dynamic-update-slice":
            total += array.bytes
    return min(total, array.bytes)


def _bytes_written(root: Instruction) -> int:
    if root.opcode in ("tuple", "bitcast"):
        return sum(map(_bytes_written, root.inputs))
    return root.inputs[1].bytes if root.opcode == "dynamic-update-slice" else root.bytes


def _matmul_seconds(matmul: Instruction) -> float:
    left = matmul.inputs[0]
    axes = _numbers(matmul.detail(r'lhs_contracting_dim\w*"?[=:] ?.([\d", ]*)'))
    precision = "16-bit"
    if left.result.startswith("f32"):
        precision = "float32" if "highest" in matmul.details.lower() else "tf32"
    return 2 * math.prod(matmul.shape) * math.prod(left.shape[axis] for axis in axes) / FLOPS[precision]


def _attention_seconds(call: Instruction, target: str) -> float:
    """For cuDNN's kernels and the Hopper ones, by the number of matrix products that each takes a tile."""
    if "mosaic" in target:
        causal, products = True, 2 if "_forward" in call.details else 4 if "_keys" in call.details else 3
    else:
        causal, products = "CAUSAL" in call.details, 5 if "Backward" in target else 2
    queries, keys = [operand.shape for operand in call.inputs if len(operand.shape) == 4][:2]
    return products * 2 * math.prod(queries) * keys[1] * (0.5 if causal else 1) / FLOPS["attention"]


def _launch(instruction: Instruction, fused: list[Instruction]) -> tuple[str, float]:
    """What sort of work one launch is, and its time."""
    opcode, target = instruction.opcode, instruction.detail(r'custom_call_target="([^"]*)')
    read, arithmetic = sum(operand.bytes for operand in instruction.inputs), 0.0
    if _COLLECTIVE.match(opcode):
        trips = 2 if opcode.startswith("all-reduce") else 1
        return "collectives", trips * max(read, instruction.finished.bytes) / BYTES_A_SECOND["link"]
    traffic, sort = read + instruction.bytes, "matrix products"
    if "fmha" in target or "mosaic" in target:
        sort, arithmetic = "fused mixing", _attention_seconds(instruction, target)
    elif opcode == "dot" or "cublas" in target:
        arithmetic = _matmul_seconds(instruction)
    elif opcode.startswith("fusion"):
        arithmetic = sum(_matmul_seconds(inner) for inner in fused if inner.opcode == "dot")
        traffic = sum(_bytes_read(inner) for inner in fused if inner.opcode == "parameter") + _bytes_written(fused[-1])
    elif opcode.startswith("dynamic-update-slice"):
        traffic = 2 * instruction.inputs[1].bytes
    elif opcode.startswith(("slice", "dynamic-slice", "copy")):
        traffic = 2 * instruction.finished.bytes
    return sort if arithmetic else "memory traffic", max(
        arithmetic, traffic / BYTES_A_SECOND["memory"], SHORTEST_LAUNCH
    )


def costs(text: str) -> list[Cost]:
    """One for each instruction that the device runs, from `Compiled.as_text()`."""
    computations = _computations(text)

    def walk(name: str, repeats: float, enclosing_turns: float) -> Iterator[Cost]:
        for instruction in computations[name]:
            opcode, source = instruction.opcode, instruction.detail(r'op_name="([^"]*)') or instruction.opcode
            callee = instruction.detail(r"(?:body|calls|to_apply)=%([\w.\-]+)")
            if opcode == "while":
                # The only loops of unknown length here go over the tiles left of a diagonal.
                stated = instruction.detail(r'"known_trip_count":\{"n":"(\d+)')
                turns = int(stated) if stated else (enclosing_turns - 1) / 2
                if not stated:
                    checks = repeats * (turns + 1)
                    yield Cost("waits for the host", source, checks, checks * HOST_ROUND_TRIP)
                yield from walk(callee, repeats * turns, turns)
            elif opcode == "conditional":  # The loss's second pass, which a working model never takes.
                yield Cost("waits for the host", source, repeats, repeats * HOST_ROUND_TRIP)
            elif opcode in ("call", "async-start"):
                yield from walk(callee, repeats, enclosing_turns)
            elif opcode not in _BOOKKEEPING and not opcode.endswith("-done"):
                sort, seconds = _launch(instruction, computations[callee] if callee else [])
                yield Cost(sort, source, repeats, repeats * seconds)

    return list(walk("", 1, 1))
