"""Checks that a rewritten model computes what the original did."""

from rewritelang.verify.findings import Mismatch, Verification
from rewritelang.verify.verifier import Verifier

__all__ = ["Mismatch", "Verification", "Verifier"]
