"""The code of the steps that read or write a cache."""

from __future__ import annotations

from kogc.codegen.expressions import applied, bare
from kogc.codegen.index import Index, flatten
from kogc.codegen.loops import Loops, braces
from kogc.ir import ops
from kogc.ir.axes import size_of
from kogc.ir.graph import Node, cache_of
from kogc.ir.phases import Attention, Pick


class CacheSteps(Loops):
    def _open_cache(self, step: Attention) -> list[str]:
        cache = cache_of(step.node)
        value = size_of(cache.value) if isinstance(cache, ops.Attend) else 0
        sizes = [size_of(cache.query), size_of(cache.key), value, cache.window, cache.splits, size_of(self.phase.pins)]
        shape = ", ".join(map(str, [*sizes, step.chunk_bytes, *[cache.every] * (cache.every > 1)]))
        return [
            f"const Cache<{shape}> cache(b.launch.state + {self.symbols.address(step.cache)}, task.item, b.pos);",
            *["prefetch_cache(b, cache);"] * (not cache.picks),
        ]

    def _append(self, node: Node) -> list[str]:
        key, unwanted = self.symbols.local(node.inputs[1]), f"cache.live <= {cache_of(node).picks} || cache.rows == 0"
        skip = braces(f"if ({unwanted})", ["b.sync();", "return;" if self.one_task else "continue;"])
        return [f"append(b, cache, {key}, nullptr);", *skip, "prefetch_cache(b, cache);"]

    def _search(self, node: Node) -> list[str]:
        search, (q, _, *others) = node.op_as(ops.Search), node.inputs
        scope, at = self._enter(self._over("i", search.query), self._over("j", search.key))
        element = f"return {bare(scope.read(q, at, 'float'))};"
        lines = braces("const auto query = [&](u32 i, u32 j)", [*scope.lines, element], "};")
        scope, at = self._enter(self._over("i", search.query))
        values = ["product", *(scope.read(source, at, "float") for source in others)]
        for name, operands, _ in search.formula:
            values.append(scope.bind(node, applied(name, [values[i] for i in operands])))
        areas = f"{self.symbols.local('partials')}, {self.symbols.mail(node)}"
        head = f"search(b, cache, {areas}, query, [&](u32 i, float product)"
        return lines + braces(head, [*scope.lines, f"return {values[-1]};"], "});")

    def _pick(self, step: Pick) -> list[str]:
        areas = f"{self.symbols.local('selection', 'u32')}, {self.symbols.local('picks', 'int')}"
        scores, picks = self.symbols.mail(step.search), cache_of(step.search).picks
        return [f"const auto picked = pick_rows<{picks}, {step.held}>(b, cache, {scores}, {areas});"]

    def _attend(self, step: Attention) -> list[str]:
        attend = step.node.op_as(ops.Attend)
        _, at = self._enter((Index(), attend.query + attend.value))
        areas = [*map(self.symbols.local, step.node.inputs[:3]), self.symbols.local("partials")]
        words = [
            f"{self.symbols.mail(n)} + {flatten(n.axes, at)}" if n else "nullptr" for n in (step.node, step.weight)
        ]
        return [
            f"attend(b, {'picked' if attend.picks else 'cache'}, {', '.join(areas)},",
            f"       {', '.join(words)});",
        ]
