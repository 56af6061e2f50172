"""From a model and one input to one result. Start at `function.py`, which takes these steps:

1. `given.py` loads the model and reads the input.
2. A file of `questions/` turns what the user `Asked` into a `Question`: a function with one row of
   scores. Those files share `question.py`, `text.py`, `sound.py` and `generation.py`.
3. `baselines.py` picks a baseline that suits the input, or reads the user's.
4. `api/recording.py` records one pass of that function, and makes its matrix.
5. `explanation.py` has `inside/` sweep the rows once, and returns the `Explanation`.
6. `result.py` holds it, as `Explained`, and has `report/` draw it.

`matrices.py`, `saved.py`, `counterfactual.py` and `demo.py` feed `report/` for the other commands.
"""
