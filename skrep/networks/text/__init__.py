"""Texts, chats, and rows for their words and spans."""
