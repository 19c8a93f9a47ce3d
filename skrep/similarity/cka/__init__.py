"""Linear CKA."""
