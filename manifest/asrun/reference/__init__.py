"""Takes the reference that `manifest replay` compares with: from a live model, or from one that was loaded.

| Part | Job |
|---|---|
| `texts.py` | The fixed chats |
| `encoding.py` | Encodes them with a tokenizer and its template |
| `predicting.py` | Runs a model on them |
| `loading.py` | Loads a base model to compare with |
| `live.py`, `harmless.py` | Run the model inside the training's process, where the script cannot tell |
"""
