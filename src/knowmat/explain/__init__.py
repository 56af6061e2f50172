"""From a model and one input to one result.

`function.py` is where to start: it loads the model, reads the input, has `questions/` say what is
asked, records one pass, and has `sweep.py` pull its rows once. `result.py` shows what that found.
"""
