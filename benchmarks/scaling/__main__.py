"""Worker processes cannot import a package's `__main__`, so the work is in `run`."""

from benchmarks.scaling.run import main

main()
