"""The portable graph: symbolic sizes, typed primitives, tracing, and a NumPy evaluator."""

from stoker.ir import functions as functions  # It gives values their operators, as `sizes` does for sizes.
