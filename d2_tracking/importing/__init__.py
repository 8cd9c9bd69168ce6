"""`d2-tracking import`: parse an untracked job's directory into attempts, and append what the journal lacks.

`directory` makes `Attempt`s of what `log` and `metrics` read. `importer` chooses a run for each and says how
it has ended, `transcript` makes the records that the run lacks, and `writing` appends them. `--follow`
repeats that whenever the files have changed.
"""
