"""The live back end: Numba kernels over the units that are on. CPU and float32 only.

All rows of a matrix share one activation pattern. Each live unit gets one *line* of an arena, which
holds that unit's value in every row of the current block, so the vector lanes run across rows and
the sparsity costs nothing but index lookups.

    planner  walks the quiver backwards once, and lists the steps and their units
    stencil  sees a convolution or a matrix product as cells, taps and weights
    program  runs the steps for each block of rows
    finish   multiplies factors out, and takes the sums for the self-check
    kernels, lists, tile, threads  the compiled loops, and what they stand on
"""
