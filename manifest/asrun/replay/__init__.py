"""Asks a saved model or a server the fixed chats again, for `manifest replay`.

| Part | Job |
|---|---|
| `replaying.py` | Runs the other parts in order, and writes the note |
| `target.py` | Finds the model that PATH names, and the record of its training |
| `subject.py` | What a model or a server must offer, and the questions that it is asked |
| `servers/` | One file for each kind of server |
| `loader.py`, `worker.py`, `loaded.py` | Load a model with transformers, in a process of its own |
| `gguf_server.py` | Starts llama.cpp's server on a GGUF file |
"""
