"""`manifest ablate`: change a key, run a few steps, and see whether the training changes.

| Part | Job |
|---|---|
| `investigation.py` | Which keys to try, and where the results go |
| `experiments.py` | Which trials to run for them |
| `comparison.py`, `printed.py` | A trial against the unchanged runs: its tensors, and its text |
| `digests.py` | Tensors as digests and sums |
| `reporting.py` | The note, and the report |
| `recorded.py` | The run that the command has already recorded, if there is one |
| `changes/` | Other values, and the command line or file that holds one |
| `running/` | Starts and ends trials, and collects what they wrote |
| `containment/` | Keeps a trial from the user's files and from the network |
| `trial/` | Inside the training process: seeds, each step's stages, the stop |
| `heap/` | At the stop: whether what is kept of the value can still act |
"""
