"""Runs a PTX kernel for the stand-in driver, with all its threads in step. It knows a few instructions."""

import re

import numpy as np

_ARITHMETIC = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mad": lambda a, b, c: a * b + c,
    "mov": lambda a: a,
    "cvt": lambda a: a,
    "cvta": lambda a: a,
    "setp.ne": lambda a, b: a != b,
}


class Kernel:
    shared_bytes = 0

    def __init__(self, source):
        source = re.sub(r"//.*", "", source)
        head = re.search(r"\.entry (\w+)\(\.param \.align 8 \.b8 (\w+)\[(\d+)\]\)\s*\{(.*)\}", source, re.S)
        self.name, self._argument_name, self.argument_bytes = head[1], head[2], int(head[3])
        self._bits, self._labels, self._code = {}, {}, []
        for statement in filter(None, map(str.strip, head[4].split(";"))):
            label, _, statement = statement.rpartition(":")
            self._labels[label] = len(self._code)
            words = statement.replace(",", " ").split()
            if words[0] == ".reg":
                self._bits |= dict.fromkeys(words[2:], 1 if words[1] == ".pred" else int(words[1][2:]))
            else:
                self._code.append(words)

    def run(self, grid, block, argument, view):
        """`view(address, size)` is device memory. Returns the bytes stored."""
        names = [f"%{kind}.{axis}" for kind in ("ctaid", "tid") for axis in "xyz"]
        values = dict(zip(names, np.indices([*grid, *block], np.uint64).reshape(6, -1), strict=True))
        values[self._argument_name] = np.uint64(0)

        def read(operand):
            terms = operand.strip("[]").split("+")
            return sum((np.uint64(term) if term.isdigit() else values[term] for term in terms), np.uint64(0))

        def words(operand):
            addresses = read(operand).astype(np.int64)
            first = int(addresses.min())
            assert not (addresses % 4).any(), "a misaligned address"
            return view(first, int(addresses.max()) + 4 - first).view(np.uint32), (addresses - first) // 4

        at = stored = 0
        while (code := self._code[at])[0] != "ret":
            at += 1
            name, place, *operands = code
            if name.startswith("@") and place == "bra":
                at = self._labels[operands[0]] if values[name[1:]] else at  # an error unless all threads agree
            elif name == "st.global.u32":
                memory, indices = words(place)
                assert len(set(indices.tolist())) == len(indices), "two threads store to one address"
                memory[indices] = read(operands[0])
                stored += 4 * len(indices)
            elif name == "ld.global.u32":
                memory, indices = words(operands[0])
                values[place] = memory[indices].astype(np.uint64)
            elif name.startswith("ld.param.u"):
                values[place] = np.uint64(
                    np.frombuffer(argument, f"u{int(name[10:]) // 8}", 1, int(read(operands[0])))[0]
                )
            else:
                result = (_ARITHMETIC.get(name.rpartition(".")[0]) or _ARITHMETIC[name.split(".")[0]])(
                    *map(read, operands)
                )
                values[place] = result & np.uint64((1 << self._bits[place]) - 1)
        return stored
