"""Chats: from messages to a prompt, and from the reply to text, reasoning and tool calls."""
