# detectron2 is not on PyPI, so it and torch come from conda-forge. `make env` adds the rest with pip.
channels:
  - conda-forge
dependencies:
  - python>=3.10
  - detectron2
  - pip
