"""Finds how much each site's error moves the outputs, from far fewer runs than there are sites.

Each probe is a run in which every site has a little of its own error added, with a random sign.
So little that the effects add up: a probe's outputs move by the signed sum of the sites' effects.
These point in unrelated directions, so the products of n probes with each other are about n² / 2
equations for the effects' sizes.
"""

from __future__ import annotations

import math

import numpy as np

from rewritelang.check.verify.compare import is_float
from rewritelang.check.verify.inputs import Arrays

AMPLITUDE = 3e-3  # relative; well above rounding, and small enough to pass through linearly
_MOST_PROBES = 48
_MOST_ELEMENTS = 1 << 15  # of each output
_ROUNDS = 30


class Probes:
    """`signs[probe, site]` says how to add each site's error."""

    def __init__(self, sites: int) -> None:
        self._random = np.random.default_rng(0)
        self.count = min(2 * math.isqrt(sites) + 4, _MOST_PROBES, sites)
        is_few = self.count == sites
        self.signs = np.eye(sites) if is_few else self._random.choice([-1, 1], (self.count, sites))
        self._products: list[np.ndarray] = []

    def note_output(self, plain: np.ndarray, probed: Arrays) -> None:
        if not is_float(plain):
            return
        places = np.flatnonzero(np.isfinite(plain))
        if len(places) > _MOST_ELEMENTS:
            places = self._random.choice(places, _MOST_ELEMENTS, replace=False)
        if any(each.shape != plain.shape for each in probed):  # the data decides its size
            return
        sampled = np.array([each.reshape(-1)[places] for each in (plain, *probed)], np.float64)
        with np.errstate(all="ignore"):
            moves = (sampled[1:] - sampled[0]) / np.linalg.norm(sampled[0])
            products = moves @ moves.T
        if np.isfinite(products).all() and products.any():
            self._products.append(products)

    def effects(self, sites: list[int]) -> np.ndarray:
        """For these columns of `signs`, the outputs' squared error that each one's noise gave."""
        if not self._products or not sites:  # such as where all outputs are labels
            return np.full(len(sites), AMPLITUDE**2)
        # The error is the worst output's, so that one counts most.
        weights = np.array([np.trace(each) for each in self._products]) ** 2
        return _variances(self.signs[:, sites], np.average(self._products, axis=0, weights=weights))


def _variances(signs: np.ndarray, products: np.ndarray) -> np.ndarray:
    """The likeliest v ≥ 0 for `products` to be a sample of signs · diag(v) · signsᵀ, plus the
    doubt that the misfit leaves. Without that, the sites that seem harmless by chance would win."""
    probes, sites = signs.shape
    variances = np.full(sites, np.trace(products) / np.square(signs).sum())
    ridge = np.eye(probes) * np.trace(products) / probes * 1e-6
    for _ in range(_ROUNDS):
        inverse = np.linalg.inv(signs * variances @ signs.T + ridge)
        whitened = inverse @ signs
        precision = (whitened * signs).sum(0)
        variances *= np.sqrt(np.maximum((whitened * (products @ whitened)).sum(0), 0) / precision)
    if np.count_nonzero(signs) == sites:  # each had a probe of its own
        return variances
    misfit = inverse @ (products + ridge) - np.eye(probes)
    return variances + math.sqrt(abs(np.trace(misfit @ misfit))) / probes / precision


def local_error(exact: Arrays, approximate: Arrays) -> float:
    """The squared relative error of a typical row. A few rows may be a thousand times the others,
    as a language model's first token is, and must not hide what happens to those."""
    shares = []
    for a, b in zip(exact, approximate, strict=True):
        if a.shape != b.shape:
            return math.inf
        if not a.size:
            continue
        a, b = (each.astype(np.float32).reshape(-1, (a.shape or (1,))[-1]) for each in (a, b))
        with np.errstate(all="ignore"):
            same = (a == b) | (np.isnan(a) & np.isnan(b))
            errors = _squares(np.where(same, 0, a - b))
            sizes = _squares(np.where(np.isfinite(a), a, 0))
            typical = np.quantile(sizes, 0.75) or sizes.mean()
            shares.append(np.where(errors, errors / np.maximum(sizes, typical), 0).mean())
    worst = float(np.max(shares, initial=0))
    return worst if math.isfinite(worst) else math.inf


def _squares(rows: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", rows, rows, dtype=np.float64)
