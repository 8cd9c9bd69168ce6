"""Detects a hung job, and reports which rank holds it up."""
