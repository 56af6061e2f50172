"""Long work that resumes, on one machine or many. Internal: `knowmat.compute` is the public name.

`runner` is the engine, which runs tasks here or through `cluster`. Its two keepers are
`store_keeper`, for the matrices of `compute`, and `task_folder`, for the results of a study.
"""
