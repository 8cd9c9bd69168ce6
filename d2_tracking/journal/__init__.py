"""The files that hold a run. `docs/journal.md` specifies them."""
