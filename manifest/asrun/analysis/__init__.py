"""Reads the user's source, to follow a value to where it came from or to where it goes.

| Part | Job |
|---|---|
| `read_back/` | Where did the value that a call passes come from? |
| `unread_keys/` | Which keys of a config does the source name, and which go out of sight? |
| `later_uses/` | Can the code that a stopped program has yet to run still use a value? |
| `flow.py` | Follows a value forward, for the last two |
| `known_calls.py` | The calls that copy, convert, print or load a value |
| `program.py` | The user's files that this process has loaded |
| `source.py`, `syntax.py` | One parsed file, and one of its nodes |
| `frames.py` | Where a frame stands |

Nothing here watches a program or writes evidence: `capture/reads/` and `ablate/heap/` do that.
"""
