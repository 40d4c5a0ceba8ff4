"""Worker processes cannot import a package's `__main__`, so the work is in `run`."""

from benchmarks.robustness.run import main

main()
