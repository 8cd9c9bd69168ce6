# The oldest stack that d2_tracking supports, as people have it. `make old-env` installs d2_tracking into it.
channels:
  - conda-forge
dependencies:
  - python=3.10
  - pytorch=1.13.1=cpu*
  - numpy=1.23
  - pillow=9
  - detectron2
  - setuptools<70 # torch 1.13 imports pkg_resources.packaging.
  - pip
