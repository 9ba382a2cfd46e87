"""The verifier passes real schedules, and rejects each planted fault."""

from dataclasses import replace

import pytest

from kogc.base.errors import ScheduleFault
from kogc.ir import ops
from kogc.ir.instructions import Attention, Epilogue, LoadState, Sample, Store, Sync
from kogc.ir.places import Rows
from kogc.verify.schedule import verify
from tests.support.engines import schedule_of, with_program
from tests.support.paths import CASES


@pytest.fixture(scope="module")
def good():
    schedule = schedule_of(CASES / "llama", blocks=7)
    verify(schedule)
    return schedule


def find(schedule, title):
    return next(i for i, phase in enumerate(schedule.decode.phases) if phase.title == title)


def edited(schedule, title, **changes):
    """The schedule with some fields of one phase passed through functions."""
    phases, at = list(schedule.decode.phases), find(schedule, title)
    phases[at] = replace(phases[at], **{name: change(getattr(phases[at], name)) for name, change in changes.items()})
    return with_program(schedule, 0, phases=tuple(phases))


def with_instructions(schedule, title, kind, change):
    return edited(
        schedule,
        title,
        instructions=lambda instructions: tuple(change(s) if isinstance(s, kind) else s for s in instructions),
    )


def with_tasks(schedule, title, change):
    return edited(schedule, title, partition=lambda partition: replace(partition, tasks=tuple(change(partition.tasks))))


def sent_by(schedule, title):
    instruction = schedule.decode.phases[find(schedule, title)].instructions[-1]
    return instruction.node if isinstance(instruction, Attention) else instruction.sends[0]


def sharing(schedule, first, second):
    """The second phase's result goes into the first's channel."""
    a, b = sent_by(schedule, first), sent_by(schedule, second)
    return replace(
        schedule,
        channels={**schedule.channels, b: schedule.channels[b]._replace(offset=schedule.channels[a].offset)},
    )


def rejects(schedule, message):
    with pytest.raises(ScheduleFault, match=message):
        verify(schedule)


def test_a_wait_with_no_producer(good):
    rejects(
        with_instructions(good, "layer 0: wo", Epilogue, lambda instruction: replace(instruction, sends=())),
        "waits for `x`, which has no producer",
    )


@pytest.mark.parametrize("title", ["layer 1: gate, up", "layer 0: attention", "choose"])
def test_a_task_that_nobody_was_given(good, title):
    rejects(with_tasks(good, title, lambda tasks: tasks[:-1]), "has no producer")


def test_a_cycle(good):
    phases, at = list(good.decode.phases), find(good, "layer 0: gate, up")
    phases[at], phases[at + 1] = phases[at + 1], phases[at]
    rejects(with_program(good, 0, phases=tuple(phases)), "cycle: `layer 0: down` waits for")


def test_a_row_written_twice(good):
    def overlap(tasks):
        (begin, length, base), *_ = tasks[1].rows
        return tasks[0], tasks[1]._replace(rows=(Rows(begin - 1, length + 1, base),)), *tasks[2:]

    rejects(with_tasks(good, "layer 0: down", overlap), r"row \d+ of `layer 0: down` is written twice")


def test_a_channel_rewritten_while_other_blocks_read_it(good):
    rejects(sharing(good, "layer 0: gate, up", "layer 0: down"), "early buffer reuse")


def test_a_channel_reused_after_a_hand_off_from_all_its_readers_is_sound(good):
    verify(sharing(good, "layer 0: wo", "layer 0: down"))


def test_a_grid_barrier_with_one_copy_where_some_blocks_are_idle():
    verify(good := schedule_of(CASES / "llama", blocks=300))
    single = with_instructions(
        good,
        "choose",
        Sample,
        lambda instruction: replace(instruction, arrivals=instruction.arrivals._replace(copies=1)),
    )
    rejects(single, "early buffer reuse: `choose` writes `the grid barrier`")


@pytest.fixture(scope="module")
def shared():
    verify(schedule := schedule_of(CASES / "laneformer", blocks=5, tp=4))
    return schedule


def test_an_exchange_that_no_rank_sends(shared):
    silent = with_instructions(
        shared,
        "layer 1: wo",
        Epilogue,
        lambda instruction: replace(
            instruction, sends=tuple(n for n in instruction.sends if not isinstance(n.op, ops.Exchange))
        ),
    )
    rejects(silent, "`layer 3: wo` waits for `.*`, which has no producer")


def test_a_peer_buffer_rewritten_while_a_slower_rank_reads_it(shared):
    """Within a rank, hand-offs would make this safe. Nothing tells a rank that its peers have come as far."""
    first, later = shared.collectives[0], shared.collectives[-1]
    assert first.awaited < later.sent
    moved = shared.channels[later.node]._replace(offset=shared.channels[first.node].offset)
    rejects(replace(shared, channels={**shared.channels, later.node: moved}), "may still be reading")


def test_a_step_whose_barrier_leaves_out_the_other_ranks(shared):
    rejects(
        with_instructions(shared, "choose", Sample, lambda instruction: replace(instruction, across=())),
        "rank's arrival",
    )


def test_a_grid_barrier_with_one_copy_among_ranks_that_exchange_nothing_else(tmp_path):
    (spec := tmp_path / "apart.yaml").write_text("extends: smollm2-135m\nshard: [vocab]\nparams: {layers: 1}\n")
    verify(good := schedule_of(spec, blocks=7, tp=2))

    def single(instruction):
        return replace(instruction, across=(instruction.across[0], instruction.across[1]._replace(copies=1)))

    rejects(
        with_instructions(good, "choose", Sample, single), "early buffer reuse: `choose` writes `the ranks' barrier`"
    )


def test_a_missing_barrier(good):
    unsynced = edited(
        good, "layer 1: gate, up", instructions=lambda instructions: tuple(s for s in instructions if s != Sync())
    )
    rejects(unsynced, "no barrier since its write")


def test_shared_memory_reused_early(good):
    def clash(buffers):
        return {**buffers, "products": buffers["products"]._replace(offset=next(iter(buffers.values())).offset)}

    rejects(edited(good, "layer 1: gate, up", locals=clash), "early buffer reuse")


def test_kept_rows_overwritten_before_they_are_recalled(good):
    residual = good.decode.resident[sent_by(good, "layer 0: wo")]
    clobber = edited(good, "layer 0: gate, up", locals=lambda buffers: {**buffers, "products": residual})
    rejects(clobber, "`layer 0: down` reads its block's `x` after early buffer reuse")


def test_overlapping_caches(good):
    rejects(
        with_instructions(good, "layer 1: attention", Attention, lambda instruction: replace(instruction, cache=128)),
        "states overlap",
    )


def test_a_state_that_is_not_written_back_or_lies_over_another():
    verify(good := schedule_of(CASES / "qwen3_next", blocks=5))
    title = "layer 0: Pq, Pk, Pv, S"
    rejects(
        edited(good, title, instructions=lambda instructions: instructions[:-1]), "reads a state that has no producer"
    )
    rejects(
        with_instructions(good, title, LoadState | Store, lambda instruction: replace(instruction, offset=0)),
        "states overlap",
    )
    shorter = [replace(each, prompt_phases=each.prompt_phases - 1) for each in good.programs]
    rejects(replace(good, programs=tuple(shorter)), "prompt steps skip")


def test_shared_memory_that_does_not_fit(good):
    rejects(replace(good, target=replace(good.target, shared_bytes=good.decode.local_bytes - 1)), "does not fit")


@pytest.fixture(scope="module")
def routed():
    verify(schedule := schedule_of(CASES / "gpt_oss", "h200", blocks=5, tp=8))
    return schedule


def test_only_the_first_warp_s_buffers_do_without_a_barrier(routed):
    def weakened(old, new):
        return edited(routed, "layer 0: route", instructions=lambda each: tuple(new if s == old else s for s in each))

    instructions = routed.decode.phases[find(routed, "layer 0: route")].instructions
    assert Sync(in_warp=True) in instructions
    verify(weakened(Sync(in_warp=True), Sync()))
    rejects(weakened(Sync(), Sync(in_warp=True)), "no barrier since its write")
    without = tuple(each for each in instructions if each != Sync(in_warp=True))
    rejects(edited(routed, "layer 0: route", instructions=lambda _: without), "no barrier since its write")


def test_a_phase_whose_buffers_the_next_takes_over_ends_in_a_barrier(routed):
    rejects(edited(routed, "layer 0: attention", runs_on=lambda _: True), "still in use")


def test_a_channel_that_some_steps_skip_needs_wide_words():
    verify(good := schedule_of(CASES / "deepseek_v4", blocks=3))
    search = next(node for node in good.channels if isinstance(node.op, ops.Search))
    narrow = good.channels[search]._replace(wide=False)
    rejects(replace(good, channels={**good.channels, search: narrow}), "a stale tag: .* needs wide words")
