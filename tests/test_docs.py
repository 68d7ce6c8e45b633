"""The manual's code runs, and its reference pages match the product."""

import os
import re
import runpy
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import typer.main

import attnreg
from attnreg import GraphMode, GraphSupport, GroupRuntime, Runtime, resolve_mode
from attnreg._cli import app
from attnreg._graphs.drivers.reads import forbid_host_reads
from tests.support.manual import ENGINES, EXAMPLES, ROOT, read, run_samples, run_script, samples
from tests.support.plugins import IF_INTERPRETED

PAGES = ["README.md", *sorted(str(page.relative_to(ROOT)) for page in ROOT.glob("docs/**/*.md"))]


@pytest.mark.filterwarnings("ignore:FULL was downgraded")  # one sample shows a downgrade
@pytest.mark.parametrize("page", [page for page in PAGES if samples(page)])
def test_a_page_s_samples_run_in_order(page, tmp_path):
    run_samples(page, tmp_path)


@pytest.mark.parametrize("example", ["resolve_only.py", *ENGINES])
def test_an_example_passes_its_own_checks(example):
    run_script(EXAMPLES / example)


def test_a_context_divided_between_gloo_ranks():
    command = [sys.executable, EXAMPLES / "context_parallel.py"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    out = subprocess.check_output(command, env=os.environ | loopback, text=True, timeout=120)
    assert out.count(": 7 decodes match") == 2


@pytest.mark.parametrize("example", ["own_graphs.py", "small_engine.py"])
def test_an_example_notices_wrong_lengths(example, monkeypatch):
    prepare = Runtime.prepare

    def shorten_decodes(runtime, batch):
        if set(batch.query_lens) == {1}:
            batch = replace(batch, computed_lens=[length // 2 for length in batch.computed_lens])
        return prepare(runtime, batch)

    monkeypatch.setattr(Runtime, "prepare", shorten_decodes)
    with pytest.raises(AssertionError, match="not close"):
        run_script(EXAMPLES / example)


def test_the_padded_example_notices_a_replay_with_stale_metadata(monkeypatch):
    load = GroupRuntime.load

    def skip_replays(runtime, batch, captured):
        if not (captured and batch.host_seq_lens):
            load(runtime, batch, captured=captured)

    monkeypatch.setattr(GroupRuntime, "load", skip_replays)
    with pytest.raises(AssertionError, match="not close"):
        run_script(EXAMPLES / "padded_batches.py")


def test_the_eagle_example_s_steps_are_three_replays_with_no_read(monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)
    example = runpy.run_path(str(EXAMPLES / "eagle.py"))
    step, device = example["Engine"].step, torch.device(example["DEVICE"])

    def without_reads(engine):
        with forbid_host_reads(device):
            return step(engine)

    example["Engine"].step = without_reads
    example["main"](steps=6)
    assert re.search(r"target: .'FULL': 6.*\ndrafter: .'FULL': 12", capsys.readouterr().out)

    monkeypatch.setattr(Runtime, "accept", lambda *_: None)
    with pytest.raises(AssertionError, match="not close"):
        example["main"](steps=6)


def calls_made(function, *args, **kwargs):
    calls = []

    def note(frame, event, _):
        if event == "call":
            calls.append(f"{frame.f_code.co_filename}:{frame.f_code.co_name}")

    sys.setprofile(note)
    try:
        function(*args, **kwargs)
    finally:
        sys.setprofile(None)
    return calls


def defining_file(name):
    folders = (ROOT / "attnreg", ROOT / "backends" / "attnreg_backends")
    (path,) = [folder / name for folder in folders if (folder / name).exists()]
    return path


@IF_INTERPRETED
def test_the_walk_through_a_prefill_and_a_decode_is_what_a_runner_does(tmp_path):
    page, given = read("docs/architecture.md"), run_samples("docs/architecture.md", tmp_path)
    assert all(map(defining_file, re.findall(r"`(_\w+/\w+\.py)`", page)))
    config = replace(given["config"], device="cpu", backend="triton", decode_sizes=[2])
    plan = attnreg.resolve([given["spec"]], replace(config, mixed_sizes=[8]))
    runner = attnreg.Runner(
        plan,
        lambda positions, qkv: attnreg.attention(*qkv.split([4, 2, 2], 1), layer=0),
        attnreg.Cache.allocate(plan, 8),
        inputs={"qkv": attnreg.TokenInput(torch.float32, (8, 64))},
    )
    for kind in ("prefill", "decode"):
        section = page.partition(f"## A {kind}")[2].partition("\n## ")[0]
        rows = re.findall(r"^\| `(\S+\.py)` \| `(?:(\w+)\.)?(\w+)` \|", section, re.MULTILINE)
        batch = replace(given[kind], page_table=given["table"].cpu())
        calls = iter(calls_made(runner.run, batch, qkv=torch.ones(sum(batch.query_lens), 8, 64)))
        assert len(rows) > 5
        for name, owner, function in rows:
            assert f"class {owner}" in (path := defining_file(name)).read_text() or not owner
            assert f"{path}:{function}" in calls, (
                f"a {kind} does not reach {function} at that point"
            )
    written = runner.cache.kv[0].keys[:8].flatten(0, 1).any(2).any(1).nonzero().flatten()
    assert written.tolist() == [*range(48, 54), *range(96, 99)]


def test_the_api_reference_has_every_public_name_and_no_other():
    modules = (attnreg, attnreg.bench, attnreg.hf, attnreg.kit)
    public = [f"{module.__name__}.{name}" for module in modules for name in module.__all__]
    assert sorted(re.findall(r"^::: (.*)", read("docs/api.md"), re.MULTILINE)) == sorted(public)


def test_the_command_reference_has_every_command_and_flag_and_no_other():
    page, commands = read("docs/cli.md"), typer.main.get_command(app).commands
    assert re.findall(r"^## `(\w+)", page, re.MULTILINE) == list(commands)
    options = {name for each in commands.values() for option in each.params for name in option.opts}
    flags = {name for name in options if name.startswith("--")} | {"--help", "--version"}
    assert {f"--{name}" for name in re.findall(r"--(?:no-)?([a-z][a-z-]+)", page)} == flags


@pytest.mark.parametrize("level", GraphSupport)
def test_the_table_of_modes_is_the_resolver_s(level):
    asked = (GraphMode.FULL, GraphMode.FULL_AND_PIECEWISE, GraphMode.FULL_DECODE_ONLY)
    cells = [level.name, *(resolve_mode(mode, level) for mode in asked)]
    assert " | ".join(f"`{cell}`" for cell in cells) in read("docs/graph-modes.md")


def test_the_readme_links_every_page_but_the_vendors():
    linked = set(re.findall(r"\]\((docs/[^)#]+\.md)", read("README.md")))
    vendors = {page for page in PAGES if re.fullmatch(r"docs/backends/[a-z-]+\.md", page)}
    assert linked == set(PAGES[1:]) - vendors
