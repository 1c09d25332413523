"""Runs in random order, and what they show with 95% confidence."""

import itertools
import random
from typing import NamedTuple

import numpy
import pandas
import scipy.stats
from statsmodels.formula.api import ols
from statsmodels.stats.anova import anova_lm


class Estimate(NamedTuple):
    value: float
    low: float
    high: float

    def map(self, function):
        """`function` must be monotonic."""
        return Estimate(function(self.value), *sorted(map(function, (self.low, self.high))))

    def __format__(self, spec):
        return f"{self.value:{spec}} ({self.low:{spec}} to {self.high:{spec}})"


def in_random_order(cases, rounds, measure):
    """By case, one result from each round. A round takes every case once, in its own order."""
    results = {case: [] for case in cases}
    for _ in range(rounds):
        for case in random.sample(list(results), len(results)):
            results[case].append(measure(case))
    return results


def around(value, error, degrees_of_freedom):
    half = scipy.stats.t.ppf(0.975, degrees_of_freedom) * error
    return Estimate(value, value - half, value + half)


def mean(samples):
    return around(numpy.mean(samples), scipy.stats.sem(samples), len(samples) - 1)


def difference(these, those):
    """The samples are pairs, one from each round."""
    return mean(numpy.subtract(these, those))


def ratio(these, those):
    """The geometric mean over the pairs."""
    return mean(numpy.log(numpy.divide(these, those))).map(numpy.exp)


def ratio_of_means(these, those):
    """For differences, which noise can make negative. Its error is by the delta method."""
    value = numpy.mean(these) / numpy.mean(those)
    residuals = numpy.subtract(these, numpy.multiply(value, those)) / numpy.mean(those)
    return around(value, scipy.stats.sem(residuals), len(these) - 1)


def slope(xs, ys):
    line = scipy.stats.linregress(xs, ys)
    return around(line.slope, line.stderr, len(xs) - 2)


def combinations(factors):
    """The 2^k cases. Each is a tuple that says which factors are at their high level."""
    return list(itertools.product((False, True), repeat=len(factors)))


class Term(NamedTuple):
    """A factor, or an interaction of several."""

    factors: tuple
    # From the low level to the high one, which is twice the model's coefficient.
    effect: Estimate
    # Of the total sum of squares.
    share: float


def factorial(factors, responses):
    """Fits the full 2^k·r model. Returns its terms, and the share left to experimental error."""
    columns = [f"x{index}" for index in range(len(factors))]
    rows = [
        [1 if high else -1 for high in case] + [response]
        for case, replicates in responses.items()
        for response in replicates
    ]
    model = ols(f"y ~ {' * '.join(columns)}", pandas.DataFrame(rows, columns=[*columns, "y"])).fit()
    squares, intervals = anova_lm(model)["sum_sq"], model.conf_int()
    shares = squares / squares.sum()
    terms = [
        Term(
            tuple(factors[columns.index(column)] for column in term.split(":")),
            Estimate(model.params[term], *intervals.loc[term]).map(lambda q: 2 * q),
            shares[term],
        )
        for term in model.params.index.drop("Intercept")
    ]
    return sorted(terms, key=lambda term: -term.share), shares["Residual"]
