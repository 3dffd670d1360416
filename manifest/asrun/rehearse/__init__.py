"""Carries out `manifest rehearse`: it runs a few steps in `ablate`'s trials, and tests the computation.

| Part | Job |
|---|---|
| `rehearsal.py` | Runs the trials, and puts the results in their place |
| `properties/` | One file for each test that is made inside the first trial, on its model and its data |
| `equivalences/` | One file for each test that takes the first step again in another way |
| `stage.py`, `director.py` | Set the training process up, and decide what is tested when |
| `trial/` | Records the model's calls in that process, and runs them again with a change |

A test measures, and the check of the same id in the verifier's `topics/rehearsal/` judges.
"""
