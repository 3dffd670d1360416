"""Carries out `manifest ablate`: it changes a key, runs a few steps, and sees whether the training changes.

| Part | Job |
|---|---|
| `investigation.py` | Chooses the keys to try, and puts the results in their place |
| `inquiry.py` | Knows the recorded run and the earlier results, here and for `manifest rehearse` |
| `experiments.py` | Chooses the trials to run for them |
| `comparison.py`, `printed.py` | Compare a trial with the unchanged runs: its tensors, and its text |
| `digests.py` | Reduces tensors to digests and sums |
| `dependence.py` | Works out which environment variables the results rest on |
| `other_scripts.py` | Finds another script of the project that reads a key |
| `reporting.py` | Writes the note and the report |
| `recorded.py` | Finds the run that the command has already recorded, if there is one |
| `messages.py` | Defines what the processes tell each other |
| `changes/` | Finds other values, and edits the command line or file that holds one |
| `running/` | Starts and ends trials, and collects what they wrote |
| `containment/` | Keeps a trial from the user's files and from the network |
| `trial/` | Runs inside the training process: it seeds, digests each step, and stops |
| `heap/` | Tells at the stop whether what is kept of the value can still act |
"""
