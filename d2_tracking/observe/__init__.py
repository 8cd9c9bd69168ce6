"""The only code that wraps detectron2 and fvcore. It turns their calls into typed events."""
