"""The original's hook for rewrites that some of its operations needed."""

import popxl


def apply_pre_alias_patterns(ir: popxl.Ir, level: str = "default") -> None:
    """It has no effect: every operation is ready to compile as it is."""
