"""The manual's code runs, and its reference pages match the product."""

import re
from dataclasses import replace

import pytest
import typer.main

import attnreg
from attnreg import GraphMode, GraphSupport, GroupRuntime, Runtime, resolve_mode
from attnreg._cli import app
from tests.support.manual import ENGINES, EXAMPLES, ROOT, read, run_samples, run_script, samples

PAGES = ["README.md", *sorted(str(page.relative_to(ROOT)) for page in ROOT.glob("docs/**/*.md"))]


@pytest.mark.filterwarnings("ignore:FULL was downgraded")  # one sample shows a downgrade
@pytest.mark.parametrize("page", [page for page in PAGES if samples(page)])
def test_a_page_s_samples_run_in_order(page, tmp_path):
    run_samples(page, tmp_path)


@pytest.mark.parametrize("example", ["resolve_only.py", *ENGINES])
def test_an_example_passes_its_own_checks(example):
    run_script(EXAMPLES / example)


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


def test_the_api_reference_has_every_public_name_and_no_other():
    modules = (attnreg, attnreg.hf, attnreg.kit)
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
