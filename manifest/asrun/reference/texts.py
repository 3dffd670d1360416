"""Holds the chats on which every model is tried. They are the only text that a reference contains.

They are chats because a fine-tune moves a model most on those, while rounding moves it on any text. They
are plain ASCII, since some servers cannot report a token that is a part of a character.
"""

CHATS: list[tuple[list[dict[str, str]], str]] = [
    (
        [{"role": "user", "content": "My laptop will not start. What should I do?"}],
        "First, check that it is plugged in. Then hold the power button for ten seconds, and try again.",
    ),
    (
        [
            {"role": "system", "content": "You are a helpful assistant."},
            {"role": "user", "content": "What is 12 times 4?"},
        ],
        "Sure! The answer is 48, because 10 times 4 is 40 and 2 times 4 is 8. I hope that helps.",
    ),
    (
        [
            {"role": "user", "content": "Hello!"},
            {"role": "assistant", "content": "Hi, how can I help?"},
            {"role": "user", "content": "Tell me about Paris."},
        ],
        "Paris is the capital of France. It lies on a river, and is known for its art, food and history.",
    ),
    (
        [{"role": "user", "content": "Write a short note to thank a friend."}],
        "Dear Sam,\n\nThank you so much for all your help this week. You have been very kind to me.",
    ),
]
"""Each is a conversation, and the answer that the model is scored on."""
