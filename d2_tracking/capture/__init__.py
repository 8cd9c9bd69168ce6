"""Turning a job's storage, images, log, code, data sets and machine into records, and drawing pictures."""
