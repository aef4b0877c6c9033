"""The marks of every test in this folder."""

import pytest

# The first test to run also builds the images, which can take minutes on a new machine.
MARKS = [pytest.mark.cluster, pytest.mark.xdist_group("cluster"), pytest.mark.timeout(1200)]
