"""Random specs, each written a second time as plain Python, which imports nothing of kogc's.

Python gives the meaning: whole numbers of any size, division that rounds down, conditions that skip a branch, and its
own scopes. A tensor is a formula of its indices, so an axis is a Python variable.
"""

import math
import random
import textwrap
from typing import NamedTuple

import numpy as np
import yaml

AXES = {"a": 4, "b": 3, "c": 12}
PROBES, CONTEXT = 6, 10
VOCAB = PROBES * AXES["a"]
TABLE = np.random.default_rng(0).integers(-24, 25, size=(VOCAB, AXES["a"])) / 8  # eighths, which fp16 holds exactly
HEAD = {"checkpoint": ".", "weights": {"table": "table [vocab, a]"}}
SIZES = AXES | {"probe": PROBES, "vocab": VOCAB}


class Twin(NamedTuple):
    spec: str
    python: str
    axes: frozenset = frozenset()


def both(form, *parts, python=None, without="", along=""):
    axes = frozenset(along).union(*(part.axes - set(without) for part in parts))
    return Twin(form.format(*(p.spec for p in parts)), (python or form).format(*(p.python for p in parts)), axes)


def inside(index, size):
    if not 0 <= index < size:
        raise IndexError(index)
    return index


def rank(score, size, place):
    return sorted(range(size), key=lambda i: -score(i))[place]


NAMES = vars(math) | {"inside": inside, "rank": rank, "table": TABLE.tolist(), "pow": pow}


class Formulas:
    """Whole numbers, fp64 and activations. Each leaf is known at compile time or not, as chance has it."""

    SMALL = (-7, -3, -2, -1, 0, 1, 2, 3, 5, 11)
    LARGE = (46341, 19349663, 2**31 - 1, 2**31, -(2**31), 2654435761, 2**53 + 1, 6364136223846793005, 2**64 + 13)
    MODULI = (97, -13, 65521, 2**31 - 1, 2**32, 10**12 + 39)

    def __init__(self, seed, careless=False):
        self.random, self.careless = random.Random(seed), careless
        self.pick = self.random.choice

    def number(self, values):
        return both(self.pick(["({})", "({})", "({} + 0 * token)"]).format(self.pick(values)))

    def along(self, x, axis):
        return x if axis in x.axes else both(f"repeat({{}}, {axis})", x, python="{}", along=axis)

    def moved(self, make, depth):
        """A pick, a slice, a join or a reshaping of what `make` gives."""
        x, (one, other) = make(depth - 1), self.random.sample("ab", 2)
        match self.random.randrange(4):
            case 0:
                at = self.index(AXES[one], depth - 1)
                python = f"(lambda {one}: {{}})(inside({{}}, {AXES[one]}))"
                return both(f"{{}}[{one}={{}}]", self.along(x, one), at, python=python)._replace(
                    axes=x.axes - {one} | at.axes
                )
            case 1:
                form = f"{{}}[({one}, {other}) -> c][c -> ({other}, {one})]"
                python = f"(lambda {one}, {other}: {{}})(*divmod({other} * {AXES[one]} + {one}, {AXES[other]}))"
                return both(form, self.along(self.along(x, one), other), python=python)
            case 2:
                first, second = self.along(self.scalar(x), "b"), self.along(self.scalar(make(depth - 1)), "a")
                python = "(lambda k: (lambda b: {})(k) if k < 3 else (lambda a: {})(k - 3))(a + 1)"
                return both("({} | {})[b | a -> one | a | two][1]", first, second, python=python, without="b")
        kind = self.pick(["sum", "max", "min"])
        python = f"{kind}([{{}} for {one} in range({AXES[one]})])"
        return both(f"{kind}({{}}, {one})", self.along(x, one), python=python, without=one)

    def scalar(self, x):
        """With at most the axis that the caller adds."""
        for axis in sorted(x.axes):
            at = self.random.randrange(AXES[axis])
            x = both(f"{{}}[{axis}={at}]", x, python=f"(lambda {axis}: {{}})({at})", without=axis)
        return x

    def index(self, size, depth):
        x = self.running(self.small(depth))
        if self.careless and self.random.random() < 0.7:
            return x
        return both(self.pick([f"({{}} % {size})", f"min(max({{}}, 0), {size - 1})"]), x)

    def running(self, x):
        return both("({} + 0 * pos)", x)

    def test(self, depth):
        x, y = self.small(depth - 1), self.small(depth - 1)
        forms = [f"({{}} {sign} {{}})" for sign in ("<", "<=", "==", "!=", ">", ">=")]
        form = self.pick([*forms, "({} in [2, {}])", "({} not in [{}, 0])", "(not ({} and {}))", "(({} or {}) > 1)"])
        return both(f"({form} + 0)", x, y, python=f"int({form})")

    def small(self, depth):
        """A whole number of a few digits."""
        if depth <= 0:
            axis = self.pick("ab")
            leaves = [both("token"), both("pos"), both(f"index({axis})", python=axis, along=axis)]
            return self.pick([*leaves, self.number(self.SMALL)])
        match self.random.randrange(8):
            case 0 | 1:
                form = self.pick(["({} + {})", "({} - {})", "({} * {} % 50)", "min({}, {})", "max({}, {})"])
                return both(form, self.small(depth - 1), self.small(depth - 1))
            case 2:
                divisor = self.running(self.small(depth - 1))
                divisor = divisor if self.careless else both("({} * 2 + 1)", divisor)
                return both(self.pick(["({} // {})", "({} % {})"]), self.small(depth - 1), divisor)
            case 3:
                form = self.pick(["(-{})", "abs({})", "floor({})", "({} ** 5 % 23)", "(3 ** ({} % 9) % 17)"])
                return both(form, self.small(depth - 1))
            case 4:
                condition = self.running(self.test(depth)) if self.careless else self.test(depth)
                x, y = (self.along_all(self.small(depth - 1), condition) for _ in "xy")
                return both("({} if {} else {})", self.along_all(x, y), condition, self.along_all(y, x))
            case 5:
                return self.moved(self.small, depth)
            case 6 if not self.careless:
                return both(f"({{}} % {self.pick([7, 29, -5])})", self.large(depth - 1))
        return self.test(depth)

    def along_all(self, x, other):
        """A condition that is folded keeps only one branch's axes."""
        for axis in sorted(other.axes):
            x = self.along(x, axis)
        return x

    def large(self, depth):
        """A hash: products far past 32 bits, and at times past 64."""
        x = self.large(depth - 1) if depth > 0 else self.small(0)
        mixed = both(
            self.pick(["({} * {} + {})", "({} * {} - {})", "(({} + {}) * {})"]),
            x,
            self.number(self.LARGE),
            self.small(0),
        )
        return both(f"({{}} % {self.pick(self.MODULI)} // {self.pick([1, 1, 3, -1000])})", mixed)

    def precise(self, depth):
        """Rounding and remainders in fp64, where a last digit decides."""
        factor = self.pick(["* (1 / 3)", "* 0.1", "/ 3", "/ 7", "* (2 / 7)", "/ -10", "* 1e9"])
        x = both(f"({{}} {factor})", self.small(depth - 1))
        forms = ["floor({})", "ceil({})", "({} // 0.1)", "({} % 0.1 * 10)", "({} % -1.5)", "({} // -0.7)", "({} >= 1)"]
        return both(f"({self.pick(forms)} % 19)", x)

    def activation(self, depth):
        if depth <= 0:
            at = self.index(VOCAB, 1)
            x = both("table[vocab={}]", at, python=f"table[inside({{}}, {VOCAB})][a]", along="a")
            return self.pick([x, both("table[token]", python="table[token][a]", along="a")])
        x = self.activation(depth - 1)
        match self.random.randrange(7):
            case 0:
                form = self.pick(["({} + {})", "({} * {})", "max({}, {})", "({} / (1 + abs({})))"])
                return both(form, x, self.pick([self.activation, self.small, self.precise])(depth - 1))
            case 1:
                forms = ["tanh({})", "erf({})", "sin(tanh({}))", "exp(-abs({}))", "log(2 + abs({}))", "(tanh({}) ** 5)"]
                return both(self.pick([*forms, "sqrt(1 + abs({}))", "((1 + abs({})) ** -0.5)"]), x)
            case 2:
                forms = ["floor({})", "ceil({})", "({} // 0.375)", "({} % -0.625)", "({} * 2 ** 40 % 7)", "({} > 0.5)"]
                return both(self.pick(forms), self.activation(0))
            case 3:
                return both("({} if {} > 0 else {})", x, self.activation(0), self.small(depth - 1))
            case 4:
                best = "topk(table[token], a -> b)[1]", "rank(table[token].__getitem__, 4, b)"
                picked = both("({} * 1000003 * 19349663 % 31)", Twin(*best, frozenset("b")))
                among = Twin(f"(index(b) in {best[0]})", "(b != rank(table[token].__getitem__, 4, 3))", frozenset("b"))
                return both("({} + {})", x, self.pick([picked, among]))
        return self.moved(self.activation, depth)

    def probe(self, make):
        x = self.along(make(self.random.randint(1, 3)), "a")
        if "b" in x.axes:
            x = both("sum(0.5 * {} * (1 + index(b)), b)", x, python="sum([0.5 * {} * (1 + b) for b in range(3)])")
        return x


def _spec(probes, before="", **more):
    terms = " + ".join(f"(index(probe) == {number}) * y{number}" for number in range(len(probes)))
    lines = [before, *(f"y{number} = {probe}" for number, probe in enumerate(probes))]
    decode = "\n".join([*lines, f"logits = (0 * table[token] + {terms})[(probe, a) -> vocab]"])
    params = SIZES | {"one": 1, "two": 2} | more.pop("params", {})
    return yaml.safe_dump(HEAD | {"params": params, "decode": decode} | more, width=10**6)


def formulas(seed, careless=False):
    """A spec, and the logits for a token at a position. A careless one may leave a table, or divide by zero."""
    maker = Formulas(seed, careless)
    kinds = [maker.small] if careless else [maker.small, maker.small, maker.precise, maker.activation, maker.activation]
    probes = [maker.probe(kind) for kind in kinds]
    probes += [] if careless else [maker.probe(lambda depth: both("({} % 251)", maker.large(depth)))]
    code = [eval(f"lambda token, pos, a: {probe.python}", dict(NAMES)) for probe in probes]

    def logits(token, pos):
        found = [probe(token, pos, a) for probe in code for a in range(AXES["a"])]
        return found + [0] * (VOCAB - len(found))

    return _spec([probe.spec for probe in probes]), logits


class Rows:
    """A cache, as Python keeps it."""

    def __init__(self, window):
        self.window, self.rows, self.steps = window, [], 0

    def append(self, row, every=1):
        self.steps += 1
        if self.steps % every == 0:
            self.rows = [*self.rows, row][-self.window :]


def attend(q, keys, values):
    weights = np.exp([q @ key / 2 for key in keys.rows])
    return sum((w * value for w, value in zip(weights / weights.sum(), values.rows, strict=True)), np.zeros(4))


class Own:
    """The state of one call in one layer."""

    def __init__(self, window):
        self.K, self.V, self.S, self.P = Rows(window), Rows(window), np.full(4, 0.5), np.full((3, 4), -1.0)


class Programs:
    """Functions, closures, loops and state over vectors, with names that shadow one another and kogc's own."""

    LOCALS = ("u", "v", "e", "z", "gain", "scaling")
    # The library has a function or a built-in for each of the first names, and `softmax` has a variable `e`.
    PARAMS = ("ramp", "frequency", "mean", "size", "exp", "shift")
    KEYS = ("clip", "floor", "stretch", "quota")

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.pick, self.functions, self.count = self.random.choice, [], 0
        self.param, self.key = self.pick(self.PARAMS), self.pick(self.KEYS)

    def value(self, names, depth=2):
        if depth == 0:
            return both(self.pick(names))
        x, y = self.value(names, depth - 1), self.value(names, depth - 1)
        forms = [
            both("tanh({} - 0.5 * {})", x, y),
            both("softmax({}, a)", x, python="softmax({})"),
            both("({} - mean({}, a))", x, y, python="({} - np.mean({}))"),
            both(f"({{}} * {self.param})", x, python="({} * (1 - layer / 4))"),
            both(f"({{}} + {self.key})", x, python="({} + 0.25)"),
            both("({} + drift)", x, python="({} + 0.125 * (layer + 1))"),
            both("({0} if (pos + layer) % 3 else {1})", x, y, python="({0}, {1})[(pos + layer) % 3 == 0]"),  # both run
            both("({} if layer % 2 else {})", x, y),
        ]
        return self.pick(forms + [both(f"{name}({{}})", x) for name in self.functions] * 2)

    def body(self, names, statements):
        """Lines that end by returning all that they made, so that no variable goes unread."""
        lines, names, state = [], list(names), ["cache", "array", "ring"]
        for _ in range(statements):
            kind, x, self.count = (
                self.pick(["=", "+=", "for", "if", "def", "swap", *state]),
                self.value(names),
                self.count + 1,
            )
            name, old, fresh = self.pick(self.LOCALS), self.pick(names), f"n{self.count}"
            made = both(f"{name} = {{}}{f' + {name} / 4' * (name in names)}", x)
            if kind in state:
                state.remove(kind)
            match kind:
                case "+=":
                    made, name = both(f"{old} = tanh({old}); {old} {self.pick('+-*')}= {{}}", x), old
                case "for":
                    loop = f"for i in {{}}:\n  {old} = tanh({old} + i / 4 + {{}})"
                    made, name = both(loop, both("layer + 1", python="range(layer + 1)"), x), old
                case "if":
                    made = both(f"if layer == 1:\n  {old} = -{old}\nelif layer:\n  {old} = {old} / 2 + {{}}", x)
                    name = old
                case "def":  # it reads its caller's variables as they are when it is called
                    closure = f"def {fresh}({name}, by=0.5):\n  return {name} * by + {{}}\n{old} = tanh({old})\n"
                    made = both(closure + f"{old} = {fresh}({old}) - {fresh}(by=0.25, {name}=-{old})", x)
                    name = old
                case "swap":
                    made, name = both(f"{fresh}, {old} = {old}, {{}}", x), fresh
                case "cache":
                    every, name = self.pick([1, 1, 2]), fresh
                    form = f"@K.append(tanh({{}}), every={every}); @V.append(tanh({old}), every={every})\n"
                    made = both(form + f"{name} = attend(tanh({old}), @K, @V{{}})", x, both(", over=a", python=" "))
                case "array":
                    made, name = both(f"{fresh} = @S; @S = @S / 2 + {{}}; {fresh} = {fresh} - @S / 3", x), fresh
                case "ring":
                    python = f"own.P = np.vstack([own.P[1:], {{}}]); {fresh} = own.P[pos % 3]"
                    made, name = both(f"P.append({{}}); {fresh} = P[b=pos % 3]", x, python=python), fresh
            lines.append(Twin(made.spec.replace("@", ""), made.python.replace("@", "own.")))
            names = list(dict.fromkeys([*names, name]))
        return [*lines, both(f"return tanh({' + '.join(names)})")]

    def function(self, name):
        argument = self.pick(self.LOCALS)
        lines = [both("", python="own = call(layer)"), *self.body([argument], self.random.randint(1, 3))]
        text = (textwrap.indent("\n".join(line[side] for line in lines), "  ") for side in (0, 1))
        self.functions = [*self.functions[-1:], name]
        return Twin(*(f"def {name}({argument}):\n{each}\n" for each in text))

    def layer(self):
        """Each layer writes its caches, and reads an earlier one's, which reach it in one of several ways."""
        keep, read = self.pick(
            [
                ("if layer == 0: keys, values = @K, @V", "keys, values"),
                ("ks[layer] = @K; vs[layer] = @V", "ks[layer // 2], vs[layer // 2]"),
                ("if layer % 2 == 0: pair = [@K, @V]", "pair[0], pair[1]"),
                ("ks[layer] = cached(x)", "ks[max(layer - 1, 0)][0], ks[max(layer - 1, 0)][1]"),
            ]
        )
        written = "@K.append(tanh(x)); @V.append(tanh({}))"
        lines = [*self.random.sample([keep, written], 2), f"x = x / 2 + attend(x, {read}{{}}) + attend(-x, @K, @V{{}})"]
        lines += ["kept[layer] = x", "x = tanh({} + kept[layer // 2])"]
        over = both(", over=a", python=" ")
        made = both("\n".join(lines), self.value(["x"]), over, over, self.value(["x"]))
        return Twin(made.spec.replace("@", ""), made.python.replace("@", "own."))


def program(seed):
    """A spec, and the logits for a sequence of tokens."""
    maker = Programs(seed)
    functions = [maker.function(name) for name in ("first", "relu", "third")]
    cached = "def cached(x):\n  {1}\n  {0}K.append(tanh(-x)); {0}V.append(tanh(x * x))\n  return {0}K, {0}V\n"
    functions.append(Twin(cached.format("", ""), cached.format("own.", "own = call(layer)")))
    layer = maker.layer()
    spec = _spec(
        [f"kept[{number}]" for number in range(3)] + ["x"],
        "x = table[token]\nfor layer in 3:\n" + textwrap.indent(layer.spec, "  "),
        config={maker.key: 0.25},
        params={maker.param: "1 - layer / 4", "gain": 0.125, "drift": "gain * (layer + 1)", "window": "2 + layer"},
        state={"K, V": "cache [window, a] precise", "S": "array(0.5) [a]", "P": "ring(-1) [b, a]"},
        define="".join(function.spec for function in functions),
    )

    def logits(tokens):
        calls, rows = {}, []
        names = {"np": np, "tanh": np.tanh, "attend": attend, "softmax": lambda x: np.exp(x) / np.exp(x).sum()}
        exec("".join(function.python for function in functions), names)
        for pos, token in enumerate(tokens):
            order = iter(range(10**6))
            names |= {"pos": pos, "x": TABLE[token], "kept": {}, "ks": {}, "vs": {}}
            names["call"] = lambda layer, order=order: calls.setdefault(next(order), Own(2 + layer))
            exec("for layer in range(3):\n  own = call(layer)\n" + textwrap.indent(layer.python, "  "), names)
            rows.append(np.concatenate([*names["kept"].values(), names["x"], np.zeros(8)]))
        return np.array(rows)

    return spec, logits
