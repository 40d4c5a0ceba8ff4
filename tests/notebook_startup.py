"""Run by each kernel of `make tutorials`: nothing that a notebook teaches may draw our own warning."""

import warnings

import gluon_cdopt

warnings.simplefilter("error", gluon_cdopt.ManifoldWarning)
warnings.filterwarnings("ignore", "IProgress not found")  # The progress bars of huggingface_hub.
