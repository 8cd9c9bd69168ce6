"""`d2-tracking import`: the files of an untracked job, turned into runs.

`job_files` reads an output directory into `Attempt`s, `importer` chooses a run for each, `transcript` makes
its records, and `writing` appends those that the journal lacks.
"""
