"""Every guess that asrun makes from the name of a flag or a config key.

| Module | What a name is taken to tell |
|---|---|
| `aliases` | Which known setting a key stands for, by the aliases in the rows of `settings/table` |
| `forms` | Which check suits a key that is no known setting |
| `tuning` | Whether a key turns LoRA on, freezes a part, or starts from new weights |
| `paths` | Whether a path is read or written |
| `purposes` | Whether a key is a label, only sets how the work is done, or may differ from its copies |
| `waivers` | Whether a key needs no check |
| `config_flags` | Whether a flag names a config, and for which part of the run |
| `related` | Whether a key bears on what another check sees, as `patience` does on the number of epochs |
| `effects` | Which figures of a run a change in a key may explain |

A name is only a hint. It may choose a check or spare a key from blame, and never confirms or waives one by
itself. Names of credentials are in `values/secret_names.py`.
"""
