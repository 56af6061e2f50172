"""Long work that resumes, on one machine or many. Internal: `knowmat.compute` is the public name.

`pool` runs `tasks` here or on Dask. `runner` keeps the studies' results; `compute`, matrices.
"""
