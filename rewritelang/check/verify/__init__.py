"""Checks that a rewritten model computes what the original did."""

from rewritelang.check.verify.findings import Mismatch, Verification
from rewritelang.check.verify.verifier import Verifier

__all__ = ["Mismatch", "Verification", "Verifier"]
