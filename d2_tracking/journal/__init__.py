"""The journal: the files on disk that hold everything a run has recorded. `docs/journal.md` specifies them.

Start with `run.Run`, which users read a run through, and `folder.RunFolder`, which stands for its files.
An `Appender` writes `records` to one segment of a run, and a `Segment` reads them back.
"""
