"""`kogc explain`: its counts, how its predictions answer to the costs, the choices made from them, and its page."""

import json
from html.parser import HTMLParser

import pytest

import kogc
from kogc.compiler.model import resolve
from kogc.compiler.pipeline import generate, weight_bytes
from kogc.cost.simulate import ACTIVITIES, simulate
from kogc.ir import ops
from kogc.ir.instructions import Attention, Epilogue, MatMul, Sync
from kogc.target import load_target
from kogc.verify.schedule import verify
from tests.support.accuracy import TOLERANCES, assert_close, golden
from tests.support.engines import changed_target, emulated, schedule_of
from tests.support.inputs import cli, cli_refusal, write
from tests.support.paths import CASES

SLOW_POLLS = {"poll_gb_s": 1, "block_poll_gb_s": 1}


def explained(model, *options):
    result = cli("explain", model, *options, "--json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def cut(folder, model, params="layers: 2"):
    return write(folder / "cut.yaml", f"extends: {model}\nparams: {{{params}}}\n")


@pytest.mark.parametrize(("model", "ceiling"), [("gpt-oss-120b", 6150), ("kimi-k2.6", 915), ("qwen3-coder-480b", 880)])
def test_bytes_a_token_give_the_published_ceilings(model, ceiling):
    resolved = resolve(model, weights=False)
    assert 30.7e12 / weight_bytes(resolved.graph, resolved.weight_formats({})) == pytest.approx(ceiling, rel=0.05)


@pytest.mark.parametrize(("case", "tp"), [("llama", 1), ("gpt_oss", 2), ("deepseek_v4", 2), ("laneformer", 8)])
def test_the_counts_are_the_kernels(case, tp):
    facts = explained(CASES / case, "--target", "mi300x", "--tp", tp, "--blocks", 5, "--prompt-tokens", 60)
    model = resolve(CASES / case)
    _, built = generate(model, load_target("mi300x", 5, tp), model.open_weights().formats())
    for name in ("parameters", "weight_bytes_per_token", "handoffs_per_token", "blocking_collectives_per_token"):
        assert facts[name] == getattr(built, name)
    of_chunks = built.chunks.work_bytes + built.chunks.peer_buffer_bytes
    assert sum(facts["memory_bytes_per_rank"].values()) == sum(built.sizes) - built.sizes.shared + of_chunks
    assert sum(phase["handoffs"] for phase in facts["phases"]) == built.handoffs_per_token
    low, high = facts["predicted_tokens_per_s"]
    assert 0 < low < high < facts["ceiling_tokens_per_s"]
    # Every microsecond is somewhere.
    assert sum(times[0] for times in facts["predicted_us"].values()) == pytest.approx(1e6 / high, rel=0.01)
    assert sum(phase["predicted_us"][1] for phase in facts["phases"]) == pytest.approx(1e6 / low, rel=0.01)


def test_a_phases_bytes_are_those_of_its_matrix():
    (down, *_) = (p for p in explained("llama-3.2-1b", "--target", "h100")["phases"] if p["name"] == "down")
    assert (down["streamed_bytes"], down["blocks"], down["polled_bytes"]) == (2 * 2048 * 8192, 132, 132 * 8192 * 4)
    assert down["balance"] == pytest.approx(16 * 132 / 2048)


def test_the_simulation_meets_its_limits(tmp_path):
    """With nothing else to pay, a token costs its bytes; with no bytes to pay for, its hand-offs."""

    def time(model="llama-3.2-1b", tokens=1, **changes):
        schedule = schedule_of(
            cut(tmp_path, model, "layers: 4, vocab: 2000"), changed_target(tmp_path, "h100", **changes)
        )
        return simulate(schedule, 0, tokens).time, schedule

    free = dict.fromkeys(["memory_us", "phase_us", "step_us", "sync_us"], 1e-6) | {"load_us": [1e-6, 1e-6]}
    free |= dict.fromkeys(["poll_gb_s", "block_poll_gb_s", "instructions_per_us", "warp_instructions_per_us"], 1e12)
    size = 2 * 2048 * (4 * (3 * 8192 + 2 * 2048 + 2 * 512) + 2000)
    assert time(costs=free | {"handoff_us": [1e-6, 1], "read_gb_s": 1000})[0] == pytest.approx(size / 1e6, rel=0.02)
    found, schedule = time(costs=free | {"handoff_us": [7, 7], "read_gb_s": 1e12})
    assert found == pytest.approx(7 * schedule.handoffs, rel=0.001)

    slow = {"handoff_us": [5, 5]}
    assert time(costs=slow, ring_bytes=65536)[0] > 1.1 * time(costs=slow)[0]  # a deep ring hides waits
    assert time(flight_bytes=4096)[0] > 2 * time()[0]
    assert time(tokens=30000)[0] == pytest.approx((size + 4 * 30000 * 2048) / 3090e3, rel=0.02)
    assert time("gpt-oss-20b", costs={"memory_us": 20.0}, flight_bytes=1 << 20)[0] > time("gpt-oss-20b")[0] + 4 * 19


def test_delayed_collectives_hide_the_links(tmp_path):
    def extra(model):
        chips = (changed_target(tmp_path, "h200", costs={"link_us": [us, us]}) for us in (1, 11))
        fast, slow = (simulate(schedule_of(model, chip, tp=8), 0, 1000) for chip in chips)
        assert sum(map(slow.total, ACTIVITIES)) == pytest.approx(slow.time, rel=0.01)
        return slow.time - fast.time

    assert extra("laneformer-2b") == pytest.approx(10, abs=0.1)  # the grid barrier's
    assert extra("llama-3.2-1b") > 0.9 * 10 * 33


def instructions(schedule, kind):
    return [
        (phase, instruction)
        for phase in schedule.decode.phases
        for instruction in phase.instructions
        if isinstance(instruction, kind)
    ]


def test_attention_is_split_as_the_costs_say(tmp_path):
    def plan(**costs):
        schedule = schedule_of(
            cut(tmp_path, "laneformer-2b", "layers: 1, swa_layers: '[]'"), changed_target(tmp_path, "h200", costs=costs)
        )
        ((phase, _),) = instructions(schedule, Attention)
        return len(phase.partition.tasks), "relay" in [phase.name for phase in schedule.decode.phases]

    (few, relay), (many, merged) = (
        plan(handoff_us=[50, 50], attention_instructions=0.01),
        plan(handoff_us=[0.01, 0.01], attention_instructions=50),
    )
    assert (relay, merged) == (False, True)
    assert many >= 64 > few


def test_a_matrix_of_few_rows_takes_fewer_blocks_where_polls_are_dear(tmp_path):
    def blocks(**costs):
        schedule = schedule_of(CASES / "llama", changed_target(tmp_path, "h100", costs=costs))
        verify(schedule)
        return min(len(phase.partition.tasks) for phase, _ in instructions(schedule, MatMul))

    assert blocks(poll_gb_s=1) < blocks(memory_us=1000)  # where a block streams slowly, all must help


@pytest.mark.parametrize("target", ["cpu", pytest.param("h200", marks=emulated)])
@pytest.mark.parametrize("hops", [1, 2])
def test_an_all_reduce_takes_the_hops_that_cost_least(hops, target, tmp_path):
    chip = changed_target(tmp_path, target, costs={"handoff_us": [50, 50]} if hops == 1 else SLOW_POLLS)
    alone, shared = (schedule_of(CASES / "qwen3_moe", chip, 2, tp=tp) for tp in (1, 2))
    assert shared.blocking_collectives == 5
    second_hops = 4 if target == "cpu" else 3  # a GPU's router is multiplied in slices, beside one of them
    assert shared.handoffs - alone.handoffs == 1 + second_hops * (hops - 1)
    tokens, expected = golden(CASES / "qwen3_moe")
    with kogc.load(CASES / "qwen3_moe", target=chip, tp=2, blocks=2, emulate=target != "cpu") as engine:
        assert_close(engine.logits(tokens[:12]), expected[:12], TOLERANCES["cpu"])


def test_norms_and_biases_add_no_load_after_a_wait(tmp_path):
    schedule = schedule_of(cut(tmp_path, "gpt-oss-120b"), "mi300x")
    normed = [instruction for _, instruction in instructions(schedule, MatMul) if instruction.norm]
    assert [each.direct for each in normed] == [False] + [True] * 6  # the first is of the embedding
    assert [phase.name for phase in schedule.decode.phases if phase.runs_on] == ["all-reduce"] * 4
    early = [bool(each.early) for phase, each in instructions(schedule, Epilogue) if phase.name == "gate, up"]
    assert early == [True] * 2
    # The router's bias is copied beside the polls, before the first barrier.
    routes = [phase.instructions for phase in schedule.decode.phases if phase.name == "route"]
    assert [(type(each[1].node.op), type(each[2])) for each in routes] == [(ops.Weight, Sync)] * 2


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.words = [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.words.append(data)


def test_the_page_stands_alone_and_keeps_names_as_text(tmp_path):
    spec = write(tmp_path / "<img src=x>.yaml", "extends: gpt-oss-120b\nparams: {layers: 3}\n")
    result = cli("explain", spec, "--target", "h200", "--html", tmp_path / "page.html")
    assert "not a measurement" in result.stdout
    page = Page((tmp_path / "page.html").read_text())
    assert not [tag for tag, attributes in page.tags if tag == "script" or {"src", "href"} & attributes.keys()]
    assert "<img src=x>.yaml" in "".join(page.words)
    assert {"Dataflow of layer 1", "router", "all-reduce"} <= set(page.words)
    classes = {attributes.get("class") for _, attributes in page.tags}
    assert {"bar streaming", "bar matrices", "bar hand-off", "bar collective", "arrow collective"} <= classes


def test_a_cpu_is_measured_and_a_model_that_cannot_fit_is_told(tmp_path):
    facts = explained(CASES / "llama", "--target", "cpu", "--blocks", 1)
    assert (facts["bandwidth_method"], facts["method"], facts["fits"]) == ("measured", "predicted", True)
    small = changed_target(tmp_path, "h100", costs={"memory_gb": 2})
    assert "DOES NOT FIT" in cli("explain", "llama-3.2-1b", "--target", small).stdout


@pytest.mark.parametrize(
    ("options", "costs", "cause"),
    [
        ([], None, "name the chip"),
        (["--layer", 9], {}, "there is no layer 9"),
        (["--prompt-tokens", 10**6], {}, "do not fit the context"),
        (["--html", "/no/such/folder/page.html"], {}, "No such file"),
        ([], {"read_gbs": 1}, "did you mean `read_gb_s`"),
        ([], {"link_us": 1}, "must be [idle, loaded]"),
        ([], {"sync_us": 0}, "must be a number above 0"),
    ],
)
def test_mistakes(options, costs, cause, tmp_path):
    target = [] if costs is None else ["--target", changed_target(tmp_path, "h100", costs=costs)]
    result = cli("explain", CASES / "llama", *target, *options)
    assert (result.exit_code, result.stdout) == (1, "")
    assert cause in result.stderr


def test_top_k_and_top_p_cost_their_rounds_of_hand_offs(tmp_path):
    def extra(us):
        chip = changed_target(tmp_path, "h100", costs={"handoff_us": [us, us]})
        return explained(CASES / "llama", "--target", chip, "--prompt-tokens", 9)["predicted_sampling_us"]

    fast, slow = extra(1), extra(11)
    assert [slow[name][0] - fast[name][0] for name in ("top_k", "top_p")] == pytest.approx([80, 90])


@pytest.mark.parametrize("command", ["explain", "compile"])
def test_a_tp_beyond_one_node_is_refused(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    said = cli_refusal(command, CASES / "llama", "--target", "h100", "--tp", 16)
    assert "one process drives one node, and a node of h100 has 8; it would fit with --tp 8;" in said
    assert list(tmp_path.iterdir()) == []


def test_a_node_is_as_large_as_its_hardware_yaml_says(tmp_path):
    large = write(tmp_path / "large.yaml", "extends: h100\nnode_gpus: 16\n")
    assert json.loads(cli("explain", CASES / "llama", "--target", large, "--tp", 16, "--json").stdout)["tp"] == 16
    small = write(tmp_path / "small.yaml", "extends: h100\nnode_gpus: 1\ncosts: {memory_gb: 4}\n")
    said = cli_refusal("explain", "llama-3.2-1b", "--target", small, "--tp", 2)
    choices = said.partition("it would fit with ")[2].partition(";")[0].split(", or with ")
    assert [each.split()[::2] for each in choices[:2]] == [["--tp", "--context"], ["--tp", "--quantize"]]
    assert choices[2:] == ["--target rtx4090", "--target mi300x"]


@pytest.mark.parametrize("command", ["explain", pytest.param("compile", marks=[pytest.mark.full, emulated])])
def test_what_does_not_fit_is_told_what_would(tmp_path, command, monkeypatch):
    monkeypatch.chdir(tmp_path)
    small = write(tmp_path / "small.yaml", "extends: h100\ncosts: {memory_gb: 0.00001}\n")
    options = CASES / "llama", "--target", small, "--blocks", 2, "--prompts", "exact"
    remedy = json.loads(cli("explain", *options, "--json").stdout)["remedy"]
    assert "it would fit with --target rtx4090" in remedy
    result = cli(command, *options)
    assert result.exit_code == 0 and remedy in (result.stdout if command == "explain" else result.stderr)


@pytest.mark.full
def test_deepseek_v3_needs_a_larger_chip_than_h100():
    assert "it would fit with --target h200 --tp 8" in cli_refusal(
        "explain", "deepseek-v3", "--target", "h100", "--tp", 16
    )
    assert json.loads(cli("explain", "deepseek-v3", "--target", "h200", "--tp", 8, "--json").stdout)["fits"]
