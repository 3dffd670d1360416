"""Makes what a user would have: a base model and a file of conversations."""

import json
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent))
import tiny

tiny.make_model(Path("base"))
Path("chats.jsonl").write_text("".join(json.dumps(row) + "\n" for row in tiny.chats()))
