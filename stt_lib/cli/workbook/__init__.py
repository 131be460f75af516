"""Checked, headless runs of the notebooks."""
