"""Print the notebooks for `make tutorials` to run: all, unless notebook 9's model cannot be downloaded."""

import sys
from pathlib import Path

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
NEEDS_THE_MODEL = Path("tutorials/9-adapting-a-model-from-hugging-face.ipynb")

notebooks = sorted(Path("tutorials").glob("*.ipynb"))
try:
    for name in "config.json", "tokenizer.json", "model.safetensors":
        hf_hub_download(MODEL, name)
except (HfHubHTTPError, LocalEntryNotFoundError) as error:
    print(f"Skipping {NEEDS_THE_MODEL}, because {MODEL} could not be downloaded: {error}", file=sys.stderr)
    notebooks.remove(NEEDS_THE_MODEL)
print(*notebooks, sep="\n")
