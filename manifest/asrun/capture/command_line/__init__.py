"""The words of the training process's command line, whatever parses them.

`words` reads any command line. Where a parser is hooked, it names and converts the words that it takes.
"""

from asrun.capture import composers
from asrun.capture.command_line import line, parsers, spawning
from asrun.instrument.registry import Hook
from asrun_schema.probe_evidence.base import FLAGS

PARSERS = [*parsers.HOOKS, *spawning.HOOKS, *composers.HOOKS]
HOOKS = [Hook("sys", lambda _sys: line.LINE.begin(), [FLAGS]), *PARSERS]
