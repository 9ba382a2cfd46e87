"""Spec and config -> graph."""

from __future__ import annotations

import logging
from collections.abc import Iterator

from kogc.base import limits
from kogc.base.errors import SourceError, suggest
from kogc.frontend.bounds import Bounds, PastTheContext
from kogc.frontend.caches import SEARCH_FORM
from kogc.frontend.declarations import parse_state, parse_weight
from kogc.frontend.evaluator import Evaluator
from kogc.frontend.syntax import Syntax, parse
from kogc.frontend.values import Mistake, axes_of, describe, truth
from kogc.ir import ops
from kogc.ir.graph import Graph, Node
from kogc.spec.config import Config
from kogc.spec.spec import Spec

log = logging.getLogger("kogc")


def elaborate(spec: Spec, config: Config, context: int, or_less: bool = False) -> Graph:
    """With `or_less`, the context ends where a table of positions does."""
    try:
        return _elaborate(spec, config, context)
    except PastTheContext as error:
        if not or_less:
            raise
        try:
            graph = _elaborate(spec, config, error.fits)
        except SourceError:
            raise error from None
        log.info(f"{error.where}: this line limits the context to {error.fits:,} tokens")
        return graph


def _elaborate(spec: Spec, config: Config, context: int) -> Graph:
    assert spec.decode is not None
    _check_syntax(spec)
    evaluator = Evaluator(spec, config, context)
    for code in spec.defines:
        evaluator.run(_definitions(parse(code, "program")), evaluator.root)
    for code in spec.requires:
        for clause in _clauses(parse(code, "formula").parts[0]):
            _require(evaluator, clause)
    scope = evaluator.root.new_child()
    evaluator.run(parse(spec.decode, "program"), scope)

    where, logits = spec.decode.locate(), evaluator.shadows.use(scope["logits"]) if "logits" in scope else None
    if not isinstance(logits, Node):
        raise SourceError(where, "`decode` must end by assigning a tensor to `logits`")
    try:
        vocab = axes_of(evaluator.run(Syntax("name", ("vocab",), where), evaluator.root))
    except Mistake as mistake:
        raise SourceError(where, f"param `vocab`: {mistake}") from None
    evaluator.builder.where = logits.where
    logits = evaluator.builder.as_float(logits)
    if logits.axes == vocab and logits.dtype != "float":
        raise SourceError(logits.where, "`logits` must be real scores, but this value is only a constant")
    if logits.axes != vocab:
        raise SourceError(
            logits.where, f"mismatched axes: `logits` must be real scores [vocab], not {describe(logits)}"
        )
    shard = _shard(spec)
    ignored = tuple(evaluator.declarations.fill(code.text, code.locate(), evaluator.root) for code in spec.ignore)
    weights = tuple(evaluator.declarations.weights())
    evaluator.shadows.check()
    graph = evaluator.builder.finish(Graph((), logits, {}, weights, ignored, context, shard))
    for node in graph.nodes:
        if isinstance(node.op, ops.Products):
            raise SourceError(node.where, f"a cache's rows can be scored only to pick among them: write {SEARCH_FORM}")
        if isinstance(node.op, ops.State) and node not in graph.stores:
            raise SourceError(node.where, f"`{graph.name(node)}` is never written by the call that reads it")
    live = {state.op for state in graph.stores}
    for array in evaluator.declarations.arrays:
        if array.unread and array.state.op not in live:
            cause = (
                f"this write is lost: each layer and each call has its own `{array.name}`, and this one is never read"
            )
            raise SourceError(
                array.unread, cause, "name it only in one function, or in functions defined inside that one"
            )
    Bounds(evaluator.builder.live(logits), evaluator.operations.integers).check(logits)
    return graph


def _shard(spec: Spec) -> tuple[tuple[str, ...], ...]:
    seen = set()
    for code in sum(spec.shard, ()):
        if code.text not in spec.params:
            raise SourceError(
                code.locate(), f"`shard` names an unknown param `{code.text}`{suggest(code.text, spec.params)}"
            )
        if code.text in seen:
            raise SourceError(code.locate(), f"`shard` names `{code.text}` twice")
        seen.add(code.text)
    if long := next((entry for entry in spec.shard if len(entry) > limits.AXES_PER_VALUE), None):
        raise SourceError(long[0].locate(), f"an entry of `shard` is over the limit of {limits.AXES_PER_VALUE} axes")
    return tuple(tuple(code.text for code in entry) for entry in spec.shard)


def _check_syntax(spec: Spec) -> None:
    """Params and weights are evaluated on use, but one that cannot even be parsed is always an error."""
    for code in (*spec.params.values(), *(code for _, code in spec.formats)):
        parse(code, "formula")
    for declaration in spec.weights.values():
        parse_weight(declaration.code)
    for declaration in spec.state.values():
        parse_state(declaration.code)


def _definitions(program: Syntax) -> Syntax:
    lines: dict[str, int] = {}
    for statement in program.parts:
        if statement.kind != "def":
            raise SourceError(
                statement.where, "`define` holds only `def`s; equations go in `decode`, numbers in `params`"
            )
        if (name := statement.parts[0]) in lines:
            raise SourceError(statement.where, f"duplicate function `{name}` (first on line {lines[name]})")
        lines[name] = statement.where.line
    return program


def _clauses(condition: Syntax) -> Iterator[Syntax]:
    if condition.kind != "and":
        yield condition
        return
    for part in condition.parts:
        yield from _clauses(part)


def _require(evaluator: Evaluator, clause: Syntax) -> None:
    evaluator.params.clear()  # so that the keys behind each param are read, and can be named
    first = len(evaluator.blame.read)
    try:
        holds = truth(evaluator.run(clause, evaluator.root))
    except Mistake as mistake:
        raise evaluator.blame.mistake(mistake, clause.where) from None
    if not holds:
        keys = evaluator.blame.read[first:]
        raise evaluator.blame.refusal("the spec's `require` refuses this config", keys, clause.where)
