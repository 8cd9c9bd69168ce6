"""Everything that the training process puts into the journal."""
