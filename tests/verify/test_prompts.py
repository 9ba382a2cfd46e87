"""The verifier rejects each fault planted in a prompt program, which without it passes."""

from dataclasses import replace

import pytest

from kogc.base.errors import ScheduleFault
from kogc.ir import ops
from kogc.ir.graph import Node
from kogc.ir.prompts import Barrier, StateCopy, Value
from kogc.schedule.prompts import plan_prompts
from kogc.verify.prompts import check_prompts
from tests.support.engines import schedule_of
from tests.support.paths import CASES


@pytest.fixture(scope="module", params=["gpt_oss", "qwen3_next", "deepseek_v4"])
def good(request):
    check_prompts(program := plan_prompts(schedule_of(CASES / request.param, "h200", 2, tp=2)))
    return program


def assert_rejected(program, cause=None, **changes):
    with pytest.raises(ScheduleFault, match=cause):
        check_prompts(replace(program, modules=(replace(program.modules[0], **changes),)))


def first_of(program, kind):
    return next(
        step for step in program.modules[0].steps if isinstance(step.work, Node) and isinstance(step.work.op, kind)
    )


def test_every_barrier_is_needed_and_missed(good):
    steps = good.modules[0].steps
    for step in (step for step in steps if step.barrier):
        weaker = step._replace(barrier=Barrier(step.barrier - 1))
        assert_rejected(good, "no barrier|out of turn", steps=tuple(weaker if each is step else each for each in steps))


def test_a_missing_step(good):
    steps = good.modules[0].steps
    copies = [step for step in steps if isinstance(step.work, StateCopy) and not step.work.loads]
    for step in (*(first_of(good, kind) for kind in (ops.Product, ops.Append, ops.Terms, ops.Sorted)), *copies[:1]):
        assert_rejected(good, steps=tuple(each for each in steps if each is not step))


def test_a_misplaced_buffer(good):
    buffers, product = good.modules[0].buffers, first_of(good, ops.Product).work
    own, operand = buffers[Value(product)], buffers[Value(product.inputs[0])]
    for cause, wrong in {
        "writes over what it uses|no barrier": own._replace(offset=operand.offset),
        "outside its memory": own._replace(offset=good.work_bytes - own.bytes + 128),
        "too small": own._replace(bytes=own.bytes - own.each),
    }.items():
        assert_rejected(good, cause, buffers={**buffers, Value(product): wrong})
