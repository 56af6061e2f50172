"""The steps that pull rows through a quiver's live units. It has no kernels; a back end runs it.

All rows of a matrix share one activation pattern. Each live unit gets one *line* of an arena, which
holds that unit's value in every row of the current block, so the sparsity costs only index lookups.
"""
