"""The definitions of gkmm and gkrm, as plain Python loops that call the user's ops on NumPy scalars."""

from hmlp.reference.functions import gkmm_ref, gkrm_ref

__all__ = ["gkmm_ref", "gkrm_ref"]
