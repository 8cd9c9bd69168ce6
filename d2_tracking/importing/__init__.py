"""`d2-tracking import`: turns the output directory of an untracked job into runs.

An import parses the directory into *attempts*, each one training or one evaluation outside training, and
appends to the journal what it lacks of them. `--follow` repeats that whenever the files have changed.

    command      The loop over directories, and the delivery of their runs.
    importer     Chooses a run for each attempt, and decides how the attempt has ended.
    directory    Joins what `log` and `metrics` have read into the `Attempt`s that `attempts` defines.
    transcript   Makes the records of an attempt that its run lacks.
    writing      Appends those records, and knows what the run has already.
"""
