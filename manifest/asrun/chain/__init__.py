"""When a command has ended: what it read, the records that it carries on, and the seal of a step.

| Part | Job |
|---|---|
| `touched.py` | The paths that the command read, wrote or named |
| `inputs.py` | Those as artifacts, by content |
| `carrying.py` | Verifies an input, and copies its record |
| `prepared.py` | Whether prepared data's own inputs have changed |
| `earlier_records.py` | What becomes of the records that the output directory has already |
| `step.py` | The record of a command that took no optimizer step |
| `pairs.py`, `comparing.py` | Its fields, and the evidence for them |
"""
