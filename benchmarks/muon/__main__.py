"""The entry point of `make muon`."""

from benchmarks.muon.run import main

main()
