"""Every op of the graph. A node has one, and its inputs; the op's fields are what is known at compile time."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

from kogc.abi.layout import Layout
from kogc.ir.axes import Axes, Axis, Shard

Reduction = Literal["sum", "max"]


class Term(NamedTuple):
    """One op of a formula. Its operands count the formula's inputs, and then its terms."""

    name: str  # of a scalar function, or with `over` of a reduction
    operands: tuple[int, ...]
    over: Axes = ()


# Ops with no inputs


@dataclass(frozen=True)
class Token:
    """This step's token id."""


@dataclass(frozen=True)
class Pos:
    """This step's position."""


@dataclass(frozen=True)
class Rank:
    """This rank's number."""


@dataclass(frozen=True)
class Const:
    values: tuple[float, ...]  # in row-major order


@dataclass(frozen=True)
class Index:
    """Counts along its one axis."""


@dataclass(frozen=True)
class Weight:
    """A vector or a table."""

    weight: int  # its place in `Graph.weights`


@dataclass(frozen=True)
class Carry:
    """In a drafter: what the model kept at this position or, in a guess, what the row before it did."""


@dataclass(frozen=True)
class Guess:
    """In a drafter: 0 in a row whose carry is the model's. The rows past those count from 1."""


# Small ops, which any block may compute again for itself


@dataclass(frozen=True)
class Map:
    """A function of kogc.ir.scalars, broadcast by name."""

    function: str


@dataclass(frozen=True)
class Reduce:
    kind: Reduction
    over: Axes


@dataclass(frozen=True)
class View:
    """The input's flat index over `old` is the result's flat index over `new`, plus `offset`."""

    old: Axes
    new: Axes
    offset: int = 0


@dataclass(frozen=True)
class Concat:
    first: Axis
    second: Axis
    joined: Axis


@dataclass(frozen=True)
class Gather:
    """The first input at the second input's indices. An index outside the axis is never used."""

    along: Axis


@dataclass(frozen=True)
class TopK:
    """The indices of the largest elements, the largest first. The lowest index wins a tie."""

    along: Axis
    best: Axis


@dataclass(frozen=True)
class State:
    """An array as the last step left it."""

    number: int
    fill: float  # what a sequence starts with
    rows: int = 0  # of a ring


@dataclass(frozen=True)
class Store:
    """Its first input, a state, starts the next step as its second. It lives as long as that state does."""


@dataclass(frozen=True)
class Chain:
    """Tiny maps and reductions that one warp runs in registers."""

    formula: tuple[Term, ...]


@dataclass(frozen=True)
class Gain:
    """Its first input times its second, which is made of tables alone."""


@dataclass(frozen=True)
class Combine:
    """An attention's shares, averaged over its splits with the exponentials of their log-sum-exps as weights.

    A third input is the log-sum-exp of all else that has a part in the same softmax, such as a sink.
    """

    over: Axes


# Ops that stream a matrix or a cache


@dataclass(frozen=True)
class Dot:
    """A matrix applied to the first input. A second input, the route, picks the matrices among the experts."""

    weight: int  # its place in `Graph.weights`
    axes: Axes  # the matrix's own, in stored order, less the one along which a route picks
    over: Axes  # contracted
    batch: Axes  # the route's axes, then the input's others; the result starts with them
    experts: int = 0
    shards: tuple[Shard, ...] = ()  # set by a pass


@dataclass(frozen=True)
class Attend:
    """One softmax over the newest `window` rows. The op owns its cache, so no other can race with it.

    Its inputs are the scaled query, this step's key and value, and perhaps a search.
    """

    batch: Axes  # each has its own cache
    query: Axes  # these share one
    key: Axes
    value: Axes
    window: int
    every: int = 1  # only the last of this many steps adds its row
    picks: int = 0  # if any, it takes only so many rows, those that a search scores best; the oldest win ties
    ahead: bool = False  # it sees the rows that later tokens of its step add
    cap: float = 0  # if any, a score s counts as cap * tanh(s / cap)
    chunked: bool = False  # the row after a full window empties it
    splits: int = 1  # this and the next are set by a pass
    inside: bool = False  # the value is the start of the key, and is not stored again

    @property
    def shape(self) -> tuple[Axes, Axes, Axes, Axes]:
        return self.batch, self.query, self.key, self.value


@dataclass(frozen=True)
class Merge:
    """One softmax over the rows of several attends."""

    has_sink: bool  # as its last input


@dataclass(frozen=True)
class LogSumExp:
    """Of the scores behind its input, an attend."""


@dataclass(frozen=True)
class Search:
    """Scores a cache's rows: a formula of a row's product with each query, summed over the queries. It owns its cache.

    Its inputs are the query, this step's row, and the formula's others.
    """

    query: Axes
    key: Axes
    window: int
    every: int
    picks: int = 0  # until there are more rows than this, no score is needed
    formula: tuple[Term, ...] = ()  # its first input is the product
    splits: int = 1  # set by a pass


@dataclass(frozen=True)
class Products:
    """Each row of a cache times each query. It stands in until the frontend makes a search of it."""

    search: Search


# Ops that only move a value. Passes add them


@dataclass(frozen=True)
class Relay:
    """Its input, which blocks compute in shares and publish."""

    task_axes: Axes = ()
    whole: bool = False  # one block takes each index along the task axes, if that is few rows


@dataclass(frozen=True)
class Regroup:
    """A dot's or a relay's rows, unchanged, counted along other axes, so that readers can fix those."""


@dataclass(frozen=True)
class Exchange:
    """Every rank's input, along a new first axis."""

    direct: bool = False  # its readers' blocks add up the ranks' terms, with no relay


# Ops that nothing in the graph reads


@dataclass(frozen=True)
class Keep:
    """Its input's owners leave it for a drafter's `Carry`."""


@dataclass(frozen=True)
class Offsets:
    """Its input is a table that the sampler adds to a drafter's choice, to give a token."""


# Ops of the prompt program, for all of a chunk's tokens. A `phase` is decoding's that owns a cache


@dataclass(frozen=True)
class Operand:
    """Its input as matrices with this layout take it: in 16 bits, unless it is `precise`."""

    layout: Layout
    precise: bool


@dataclass(frozen=True)
class Sorted:
    """A route's picks, in the order of their experts."""

    experts: int


@dataclass(frozen=True)
class Product:
    """The matrices of one of decoding's products, side by side, times an operand. A second input is sorted picks."""

    number: int
    layout: Layout
    rows: int
    items: int  # that have their own rows and operands
    experts: int
    slots: int
    operand_slots: int  # `slots` if each has its own operands, or else 1


@dataclass(frozen=True)
class Queries:
    """Its input, as an attention or a search takes it."""

    key: int
    terms: int
    in_base_2: bool


@dataclass(frozen=True)
class Append:
    """Adds the chunk's keys, and any values, to a cache."""

    phase: int


@dataclass(frozen=True)
class Window:
    """A window's rows, and then the chunk's keys and values."""

    phase: int


@dataclass(frozen=True)
class Picks:
    """A bit for each row of a search's cache. Its inputs are the queries, the cache, and the formula's others."""

    phase: int


@dataclass(frozen=True)
class Flash:
    """Of queries over a cache, with any picks: every query's result, and then every query's log-sum-exp."""

    phase: int


@dataclass(frozen=True)
class Terms:
    """Every rank's input, on the rank that owns the token."""


@dataclass(frozen=True)
class Total:
    """The sum of those, on every rank."""


Leaf = Token | Pos | Rank | Const | Index | Weight | Carry | Guess
Output = Keep | Offsets
Small = Map | Reduce | View | Concat | Gather | TopK | State | Store | Chain | Gain | Combine
Fixed = Weight | Const | Index | Rank | Map | View | Gather  # the same in every step, if its inputs are
Cached = Attend | Search
Published = Exchange | Regroup | Keep  # these only say how their input is published
Chunked = Operand | Sorted | Product | Queries | Append | Window | Picks | Flash | Terms | Total
Op = Leaf | Small | Dot | Cached | Merge | LogSumExp | Products | Relay | Published | Offsets | Chunked


def name_of(op: Op) -> str:
    """A map's or a reduction's function, or else the kind of op."""
    return op.function if isinstance(op, Map) else op.kind if isinstance(op, Reduce) else type(op).__name__.lower()
