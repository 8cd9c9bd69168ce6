"""Every difference between detectron2 versions, and every private upstream name."""
