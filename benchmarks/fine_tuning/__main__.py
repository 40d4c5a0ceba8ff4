"""The entry point of `make fine-tuning`."""

from benchmarks.fine_tuning.run import main

main()
