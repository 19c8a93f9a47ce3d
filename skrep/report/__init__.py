"""The audit: the results of all the topics, as findings and as a page."""

from ._audit import Audit, audit
from ._audit_model import audit_model

__all__ = [
    "Audit",
    "audit",
    "audit_model",
]
