"""What MXNet 1.9.1 needs of NumPy before it can be imported."""

import numpy

# NumPy 1.24 removed this alias, and MXNet reads it at import.
if numpy.lib.NumpyVersion(numpy.__version__) >= "1.24.0":
    vars(numpy).setdefault("bool", bool)
