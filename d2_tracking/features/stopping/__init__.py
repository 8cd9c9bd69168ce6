"""Stopping a training early, and keeping its best model.

`EarlyStopping` runs on every rank. On the main process it starts `Scoring`, which turns each step's
evaluations into one score for the `Judge`. The judge keeps the `ScoreHistory` and the best model, and says
when to stop. A `DecisionChannel` takes that decision to the other ranks.
"""
