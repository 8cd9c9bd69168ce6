"""The journal: the files on disk that hold everything a run has recorded.

`docs/internals/journal.md` specifies them. Start with `folder.RunFolder`, which stands for one run's files.
An `Appender` writes `records` to one segment of a run, and a `Segment` reads them back.
"""
