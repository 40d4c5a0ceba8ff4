"""Worker processes cannot import a package's `__main__`, so the work is in `run`."""

from benchmarks.speed.run import main

main()
