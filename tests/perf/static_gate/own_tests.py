"""The tier's comparison and its file, on made-up figures."""

import copy
import json

import pytest

from static_gate import stored
from static_gate.judge import SHARED_BYTES, judge
from static_gate.recording import Recording

pytestmark = pytest.mark.static

ADVICE = f"If that is intended, renew the stored values with {stored.RENEW}"


def make_figures(spilled=0, shared=1024, launched=None, kernel="_product", **plan):
    return {
        "plan": {"route": "fused", "products": 3.0, "launches": 8, "peak_bytes": 4096, **plan},
        "launched": launched or {"_product": 8},
        "kernels": {kernel: {"spilled_bytes": spilled, "shared_bytes": shared}},
    }


def renew(values, triton, **figures):
    return stored.renewed(values, Recording(triton, list(figures), figures, {}))


@pytest.fixture
def values():
    return renew(renew({}, "3.6", case=make_figures()), "3.8", case=make_figures(spilled=16))


def test_each_triton_passes_with_its_own_figures(values):
    assert judge(values, "case", make_figures(), "3.6") == ([], [])
    assert judge(values, "case", make_figures(spilled=16), "3.8") == ([], [])


@pytest.mark.parametrize("triton", ["3.6", "9.9"])
@pytest.mark.parametrize(
    ("change", "line"),
    [
        ({"products": 4.0}, "plan's products: stored 3.0, now 4.0"),
        ({"launches": 9}, "plan's launches: stored 8, now 9"),
        ({"peak_bytes": 4095}, "plan's peak_bytes: stored 4096, now 4095"),
        ({"route": "cublas"}, "plan's route: stored fused, now cublas"),
        ({"launched": {"_product": 9}}, "launches of _product: stored 8, now 9"),
        ({"launched": {"_product": 8, "torch.mul": 1}}, "launches of torch.mul: stored 0, now 1"),
    ],
)
def test_any_change_of_the_plan_or_the_launches_fails(values, triton, change, line):
    assert judge(values, "case", make_figures(**change), triton)[0] == [line, ADVICE]


@pytest.mark.parametrize(
    ("change", "line"),
    [
        ({"spilled": 8}, "spilled_bytes of _product, Triton 3.6: stored 0, now 8"),
        ({"shared": 1025}, "shared_bytes of _product, Triton 3.6: stored 1024, now 1025"),
        (
            {"kernel": "_new", "spilled": 8, "shared": 0},
            "spilled_bytes of _new, Triton 3.6: stored 0, now 8",
        ),
    ],
)
def test_growth_fails_even_where_another_triton_spills_more(values, change, line):
    assert judge(values, "case", make_figures(**change), "3.6") == ([line, ADVICE], [])


def test_a_gain_passes_and_is_named(values):
    failures, (warning,) = judge(values, "case", make_figures(), "3.8")
    assert failures == []
    assert "stored 16, now 0; keep the gain" in warning


def test_a_new_triton_never_fails_on_a_spill_and_never_stays_silent(values):
    failures, (notice,) = judge(values, "case", make_figures(spilled=16), "9.9")
    assert failures == []
    assert notice.startswith("Triton 9.9 has no stored values")
    spill = "case: spilled_bytes of _product, Triton 9.9: stored 16 (under 3.8), now 24"
    assert judge(values, "case", make_figures(spilled=24), "9.9") == ([], [spill, notice])


def test_ci_needs_every_case_under_its_own_triton(values):
    values = renew(values, "3.8", case=make_figures(), added=make_figures())
    assert stored.without_values(values, "3.8") == []
    for triton, count in (("3.6", 1), ("9.9", 2)):
        (failure,) = stored.without_values(values, triton)
        assert failure.startswith(f"{count} of 2 cases have no values for Triton {triton}; add")


def test_a_case_stored_under_one_triton_is_held_under_the_other(values):
    values = renew(values, "3.8", case=make_figures(), added=make_figures())
    assert judge(values, "added", make_figures(), "3.6") == ([], [])
    assert "stored 0 (under 3.8), now 8" in judge(values, "added", make_figures(8), "3.6")[0][0]


def test_more_shared_memory_than_the_card_has_fails_under_any_triton(values):
    failures, _ = judge(values, "case", make_figures(shared=SHARED_BYTES + 1), "9.9")
    assert failures == ["shared_bytes of _product: 232449, and sm_90 has 232448"]


def test_a_case_without_stored_values_fails(values):
    (failure,), _ = judge(values, "other", make_figures(), "3.6")
    assert failure.startswith("new or renamed")


def test_a_renewal_drops_only_what_no_longer_exists(values):
    before = copy.deepcopy(values)
    assert renew(values, "3.6", case=make_figures()) == before
    assert list(renew(values, "3.6", renamed=make_figures())) == ["renamed"]
    assert renew(values, "3.6", case=make_figures(kernel="_new"))["case"]["triton"]["3.8"] == {}


def test_a_selection_renews_nothing(values):
    with pytest.raises(ValueError, match="1 of 2 cases were left out"):
        stored.renewed(values, Recording("3.6", ["case", "other"], {"case": make_figures()}, {}))


def test_a_failed_write_leaves_the_old_file_whole(values, tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError("no space left")

    stored.save(tmp_path / "values.json", values)
    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OSError, match="no space left"):
        stored.save(tmp_path / "values.json", {})
    assert [stored.load(path) for path in tmp_path.iterdir()] == [values]


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:-9],
        lambda text: f"[{text}]",
        lambda text: f"{text[:-1]}, {text[1:]}",
        lambda text: text.replace("launched", "other"),
        lambda text: text.replace("1024", "NaN"),
    ],
    ids=["cut short", "a list", "a repeated case", "a missing part", "NaN"],
)
def test_a_damaged_file_gets_one_line(values, tmp_path, damage):
    (path := tmp_path / "values.json").write_text(damage(json.dumps(values)))
    with pytest.raises(ValueError, match=r"^values\.json is damaged \(.*\); restore it from git$"):
        stored.load(path)
