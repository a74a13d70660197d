"""Chats: from messages to a prompt, and from the reply to text, reasoning and tool calls.

`template.py` is the way in. It checks a chat (`conversation.py`), fits the chat to the model's template
(`prompt/`), and returns the prompt with a description of the reply to expect (`reply/spec.py`).
"""
