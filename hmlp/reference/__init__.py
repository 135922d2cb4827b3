"""The definitions of gkmm, gkrm and pairwise, as plain Python loops that call the user's functions."""

from hmlp.reference.functions import gkmm_ref, gkrm_ref
from hmlp.reference.pairs import pairwise_ref

__all__ = ["gkmm_ref", "gkrm_ref", "pairwise_ref"]
