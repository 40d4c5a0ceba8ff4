"""The entry point of `make wordnet`."""

from benchmarks.wordnet.run import main

main()
