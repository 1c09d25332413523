"""The benchmarks' arithmetic. `make bench-quick` runs the experiments themselves."""

import random

import pytest
from bench import stats
from bench.publish import renewed
from bench.stats import Estimate
from bench.targets import TARGETS


def test_a_factorial_design_gives_the_textbooks_effects_and_shares():
    # The study of memory and cache in Jain, The Art of Computer Systems Performance Analysis.
    runs = [(15, 18, 12), (25, 28, 19), (45, 48, 51), (75, 75, 81)]
    factors = ["memory", "cache"]
    terms, error = stats.factorial(
        factors, dict(zip(stats.combinations(factors), runs, strict=True))
    )
    assert [term.factors for term in terms] == [("memory",), ("cache",), ("memory", "cache")]
    assert [term.effect.value for term in terms] == pytest.approx([43, 19, 10])
    shares = [term.share for term in terms] + [error]
    assert shares == pytest.approx([5547 / 7032, 1083 / 7032, 300 / 7032, 102 / 7032])
    assert terms[0].effect == pytest.approx((43, 38.25, 47.75), abs=0.01)


@pytest.mark.parametrize("estimate", [stats.ratio, stats.ratio_of_means])
def test_95_in_100_intervals_hold_the_true_ratio(estimate):
    noise = random.Random(1)

    def holds():
        drift = [noise.uniform(50, 150) for _ in range(20)]
        these, those = ([k * it * noise.lognormvariate(0, 0.1) for it in drift] for k in (3, 1))
        _, low, high = estimate(these, those)
        return low <= 3 <= high

    assert 920 <= sum(holds() for _ in range(1000)) <= 975


def test_a_verdict_takes_the_whole_interval():
    estimates = [Estimate(0.5, 0.1, 0.9), Estimate(0.9, 0.7, 1.1), Estimate(1.5, 1.1, 1.9)]
    verdicts = ["met", "within the noise", "**missed**"]
    assert [TARGETS["web"].verdict(it) for it in estimates] == verdicts
    assert [TARGETS["drops"].verdict(it) for it in estimates] == verdicts[::-1]


def test_publishing_replaces_only_the_tables_that_were_measured(tmp_path):
    (tmp_path / "web.md").write_text("| new |\n")
    page = "<!-- table: web -->\n\n| {} |\n\nText.\n\n<!-- table: drops -->\n\n| old |\n"
    assert renewed(page.format("old |\n| older"), tmp_path) == page.format("new")


def test_publishing_keeps_the_targets_that_were_not_measured(tmp_path):
    web, drops = (f"| {TARGETS[name].measure} | {{}} |\n" for name in ("web", "drops"))
    (tmp_path / "targets.md").write_text(drops.format("new"))
    page = f"<!-- table: targets -->\n\n{web}{drops}"
    assert renewed(page.format("old", "old"), tmp_path) == page.format("old", "new")
