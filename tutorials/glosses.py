"""The definitions of English nouns, each with the category that WordNet's lexicographers filed it under.

The data are WordNet 3.0, copyright 2006 by Princeton University. Debian's `wordnet-base` installs them, with
their licence. If `data.noun` is in another folder, name that in the environment variable WORDNET.
"""

import os
from pathlib import Path

import numpy as np

# WordNet numbers the categories of nouns from 3, in this order.
FIRST_CATEGORY = 3
CATEGORIES = (
    "top", "act", "animal", "artifact", "attribute", "body", "cognition", "communication", "event", "feeling",
    "food", "group", "location", "motive", "object", "person", "phenomenon", "plant", "possession", "process",
    "quantity", "relation", "shape", "state", "substance", "time",
)  # fmt: skip


def load():
    """A list of distinct definitions in a fixed random order, and an array of their indices in CATEGORIES."""
    folder = Path(os.environ.get("WORDNET", "/usr/share/wordnet"))
    categories = {}
    for line in (folder / "data.noun").read_text().splitlines():
        if line.startswith(" "):  # The licence.
            continue
        fields, _, gloss = line.partition("|")
        definition = gloss.partition('; "')[0].strip()  # Quoted examples may follow it.
        categories[definition] = int(fields.split()[1]) - FIRST_CATEGORY
    definitions = list(categories)
    np.random.RandomState(0).shuffle(definitions)
    return definitions, np.array([categories[definition] for definition in definitions])
