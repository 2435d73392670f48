"""Tests against parts that we did not write. `make conformance` installs them and runs the `check_*.py` files."""
