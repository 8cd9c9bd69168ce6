"""What touches detectron2, fvcore, torch and ClearML's SDK by wrapping or by private names.

`observer` turns their calls into `events`. Each other module is about one subject, and hides the differences
between versions.
"""
