"""All that reaches into detectron2, fvcore, torch and ClearML's SDK by wrapping or by private names.

`observer` turns upstream's calls into `events`. Each other module covers one subject, and hides the
differences between upstream's versions. docs/internals/patches.md lists all that is wrapped or patched.
"""
