"""How any number gets its chance level and its interval."""
