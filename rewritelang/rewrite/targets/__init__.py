"""Lowering a model until it has only what a target declares, as MLIR's dialect conversion does."""
