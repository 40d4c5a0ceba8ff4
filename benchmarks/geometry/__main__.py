"""The entry point of `make geometry`."""

from benchmarks.geometry.run import main

main()
