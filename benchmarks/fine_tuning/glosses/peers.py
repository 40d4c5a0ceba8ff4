"""The published model in `transformers`, adapted with PEFT."""

from __future__ import annotations

from pathlib import Path

from benchmarks.fine_tuning.glosses import task
from benchmarks.harness import Workload

import numpy as np
import torch
from peft import LoraConfig, OFTConfig, get_peft_model
from safetensors.torch import save_file
from transformers import BertModel, logging

logging.set_verbosity_error()  # It would report the pooler, which the model does not use.
logging.disable_progress_bar()

MODULES = {"target_modules": ["query", "value"], "modules_to_save": ["head"]}
CONFIGS = {
    "LoRA": LoraConfig(r=task.RANK, lora_alpha=task.ALPHA, **MODULES),
    "orthogonal": OFTConfig(oft_block_size=task.BLOCK_SIZE, **MODULES),
}


class Classifier(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bert = BertModel.from_pretrained(
            task.MODEL, add_pooling_layer=False, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0
        )
        self.head = torch.nn.Linear(self.bert.config.hidden_size, task.CLASSES)
        torch.nn.init.zeros_(self.head.weight)
        torch.nn.init.zeros_(self.head.bias)

    def encode(self, tokens: torch.Tensor) -> torch.Tensor:
        is_word = tokens != self.bert.config.pad_token_id
        states = self.bert(input_ids=tokens, attention_mask=is_word).last_hidden_state
        return (states * is_word[:, :, None]).sum(dim=1) / is_word.sum(dim=1, keepdim=True)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.encode(tokens))


@torch.no_grad()
def encode(tokens: np.ndarray) -> np.ndarray:
    return Classifier().encode(torch.from_numpy(tokens)).numpy()


class Learner:
    """See `task.Learner`."""

    def __init__(self, method: str, rate: float, seed: int) -> None:
        torch.manual_seed(seed)
        self.method = method
        self.net = Classifier()
        if method in CONFIGS:
            self.net = get_peft_model(self.net, CONFIGS[method])
        elif method == "head alone":
            self.net.bert.requires_grad_(False)

        self.trained = {name: param for name, param in self.net.named_parameters() if param.requires_grad}
        head = [param for name, param in self.trained.items() if "head." in name]
        others = [param for name, param in self.trained.items() if "head." not in name]
        self.rates = task.head_rate(method, rate), rate
        # The fused Adam is PyTorch's fastest, and the default of the `transformers` trainer.
        self.optimizer = torch.optim.Adam([{"params": head}, {"params": others}], fused=True)

    def step(self, batch: task.Data, share: float) -> None:
        for group, rate in zip(self.optimizer.param_groups, self.rates):
            group["lr"] = share * rate
        self.optimizer.zero_grad()
        scores = self.net(torch.from_numpy(batch.tokens))
        torch.nn.functional.cross_entropy(scores, torch.from_numpy(batch.labels)).backward()
        self.optimizer.step()

    @torch.no_grad()
    def scores(self, tokens: np.ndarray) -> np.ndarray:
        return self.net(torch.from_numpy(tokens)).numpy()

    def parameter_count(self) -> int:
        return sum(param.numel() for param in self.trained.values())

    def save(self, folder: Path) -> None:
        if self.method in CONFIGS:
            self.net.save_pretrained(folder)
            (folder / "README.md").unlink()  # An empty model card, which loading does not need.
        else:
            save_file(self.trained, folder / "trained.safetensors")


def workload(method: str, data: task.Data) -> Workload:
    return task.workload(Learner(method, task.FIRST_RATES[method], seed=0), data)
