"""The manual's examples run, its commands parse, and its links lead somewhere."""

import collections
import re
import shlex

import pytest
import torch
import torch.distributed as dist
from harness import assert_near
from manual import ROOT, blocks, run_examples

import flce
from flce import reference
from flce.bench import cli

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SELF_CONTAINED = ["api", "gpus", "grad-precision", "jobs", "memory", "numerics", "post-training"]


def small_head():
    return torch.randn(2, 5, 8), torch.nn.Linear(8, 12, bias=False), torch.randint(12, (2, 5))


def test_every_page_with_examples_has_a_test_here():
    with_examples = {page.stem for page in PAGES if blocks(page, "python")}
    tested = {"README", "distributed", "integrations", "transformers", *SELF_CONTAINED}
    tested.add("how-it-works")
    tested.add("lazy-logits")  # in lazy/test_any_module.py
    assert with_examples == tested


def test_the_readme_example():
    hidden, head, labels = small_head()
    loss = run_examples("README.md", "import flce", hidden=hidden, head=head, labels=labels)["loss"]
    assert_near(loss, reference.linear_cross_entropy(hidden, head.weight, labels), 1e-5)
    assert head.weight.grad.any()


def test_the_readmes_one_line():
    hidden, head, labels = small_head()
    model = torch.nn.Sequential(collections.OrderedDict(lm_head=head))
    given = {"flce": flce, "F": torch.nn.functional, "model": model, "ids": hidden}
    loss = run_examples("README.md", "patch", labels=labels, **given)["loss"]
    assert_near(loss, reference.linear_cross_entropy(hidden, head.weight, labels), 1e-5)


@pytest.mark.parametrize("page", SELF_CONTAINED)
def test_the_examples_that_need_nothing_else(page):
    assert run_examples(f"docs/{page}.md")["head"].grad.isfinite().all()


def test_the_example_of_a_plan(capsys):
    run_examples("docs/how-it-works.md")
    assert "in 4 chunks of 128 tokens" in capsys.readouterr().out


def test_the_manual_names_all_that_is_public():
    manual = "".join(page.read_text("utf-8") for page in PAGES)
    assert [name for name in flce.__all__ if not re.search(rf"\b{name}\b", manual)] == []


def test_the_transformers_example():
    from tiny_models import make_model

    model, tokens = make_model(), torch.arange(6)[None]
    run_examples("docs/transformers.md", "flce.patch(model)", flce=flce, model=model)
    assert model(tokens, labels=tokens).logits is None


def test_the_liger_example():
    hidden, head, labels = small_head()
    module = run_examples("docs/integrations.md", "liger")["LigerFusedLinearCrossEntropyLoss"]()
    loss = module(head.weight, hidden.flatten(0, 1), labels.flatten())
    assert_near(loss, reference.linear_cross_entropy(hidden, head.weight, labels), 1e-5)


def test_the_trl_example(trl_utils):
    own = trl_utils._ChunkedLogProbFunction
    run_examples("docs/integrations.md", "trl")
    assert trl_utils._ChunkedLogProbFunction is not own


def test_the_verl_example():
    hidden, head, labels = small_head()
    given = {"hidden": hidden, "weight": head.weight.detach(), "labels": labels}
    names = run_examples("docs/integrations.md", "verl", **given, temperature=0.7, group=None)
    expected = reference.linear_logprobs(*given.values(), temperature=0.7)
    assert_near(names["logprobs"], expected[0].flatten(), 1e-5)


def check_distributed_example():
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    hidden, head, labels = small_head()
    whole, mesh = head.weight.detach(), init_device_mesh("cpu", (dist.get_world_size(),))
    head.weight = torch.nn.Parameter(distribute_tensor(whole, mesh, [Shard(0)]))
    names = run_examples(
        "docs/distributed.md", "vocab_parallel", flce=flce, hidden=hidden, head=head,
        labels=labels, local_rows=head.weight.to_local(), group=mesh.get_group(),
    )  # fmt: skip
    assert_near(names["loss"], reference.linear_cross_entropy(hidden, whole, labels), 1e-5)
    assert_near(names["scores"].entropy, reference.linear_logprobs(hidden, whole, labels)[2], 1e-5)


@pytest.mark.slow
def test_the_distributed_example(ranks):
    ranks.run(check_distributed_example)


def test_the_commands_parse():
    lines = [line for page in PAGES for block in blocks(page, "sh") for line in block.splitlines()]
    commands = [shlex.split(line, comments=True) for line in lines if line.startswith("flce ")]
    assert {cli._parser().parse_args(words[1:]).command for words in commands} == {"bench", "plot"}


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"
