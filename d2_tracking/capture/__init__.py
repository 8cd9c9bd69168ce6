"""Turns what a job produces into journal records: scalars, images, log, config, code and machine statistics.

`cluster` reads the variables of schedulers and launchers, and `drawing` draws the pictures of reports.
"""
