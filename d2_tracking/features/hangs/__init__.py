"""Explaining a hang."""
