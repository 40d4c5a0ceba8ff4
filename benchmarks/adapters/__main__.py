"""The entry point of `make adapters`."""

from benchmarks.adapters.run import main

main()
