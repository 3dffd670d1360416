"""Works out what a command read once it has ended, carries those records on, and seals a step.

A step is a command that took no optimizer step, such as a merge or the preparation of data.

| Part | Job |
|---|---|
| `touched.py` | Lists the paths that the command read, wrote or named |
| `step_sources.py`, `trainings.py` | Decide which of those are the inputs of a step, and of a training |
| `origins.py`, `nearby.py` | Find by content the recorded model that some weights came from |
| `inputs.py` | Turns inputs into artifacts, which are known by their content |
| `shares.py` | Says which command made each file of a recorded folder |
| `carrying.py`, `copies.py` | Verify an input, and copy its record |
| `lineage.py` | Reads the records that led to an input |
| `prepared.py` | Tells whether prepared data's own inputs have changed |
| `earlier_records.py` | Decides what becomes of the records that the output directory has already |
| `step.py` | Writes and seals a step's record |
| `pairs.py`, `step_fields.py` | Work out its kind, and collect its fields and their evidence |
| `merges.py`, `exports.py`, `bases.py` | Do that for a merge or a new save, and find a fine-tune's base |
| `conversions.py`, `gguf_sources.py` | Do that for a GGUF file |
| `trained_setup.py` | Does that for the config and the tokenizer, which every such step must keep |
"""
