"""Whole experiments, from a question to a folder with a report."""

from headwise.studies.alignment import align

__all__ = ["align"]
