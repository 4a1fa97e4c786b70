"""Sorts maintenance notes with DistilBERT and LoRA. docs/pretrained-models.md explains it.

A device's data is DATA/notes.csv, with the columns `text` and `label`. Rows may be appended.
"""

import csv
import functools

import torch
from torch.nn import functional as F

from emberfl_agent import Task

BASE = "distilbert/distilbert-base-uncased"  # or a folder that holds it
HEAD = ["pre_classifier", "classifier"]
LORA = {"r": 8, "lora_alpha": 16, "lora_dropout": 0.1, "target_modules": ["q_lin", "v_lin"]}


class Notes(Task):
    name = "notes"

    def model(self):
        # These take seconds to import, which an agent that only lists its tasks is spared.
        from peft import LoraConfig, get_peft_model
        from transformers import AutoModelForSequenceClassification, logging

        logging.set_verbosity_error()  # Each assignment builds a model, and would report on it.
        logging.disable_progress_bar()
        base = AutoModelForSequenceClassification.from_pretrained(
            BASE, num_labels=len(self.params["classes"]), use_safetensors=True
        )
        model = get_peft_model(base, LoraConfig(**LORA))
        # peft's modules_to_save would keep a frozen copy of the random head, and jobs with
        # another seed or other classes would then not share their base.
        for name in HEAD:
            base.get_submodule(name).requires_grad_(True)
        return model

    @functools.cached_property
    def tokenizer(self):
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(BASE)

    def rows(self, data_dir, held_out):
        with (data_dir / "notes.csv").open(newline="", encoding="utf-8") as file:
            return [
                (row["text"], self.params["classes"].index(row["label"]))
                for number, row in enumerate(csv.DictReader(file))
                if (number % 5 == 0) == held_out
            ]

    def dataset(self, data_dir):
        return self.rows(data_dir, held_out=False)

    def validation_dataset(self, data_dir):
        return self.rows(data_dir, held_out=True)

    def encode(self, texts):
        return self.tokenizer(
            list(texts),
            padding=True,
            truncation=True,
            max_length=64,
            return_token_type_ids=False,
            return_tensors="pt",
        )

    def collate(self, samples):
        texts, labels = zip(*samples, strict=True)
        return self.encode(texts), torch.tensor(labels)

    def optimizer(self, model):
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        return torch.optim.AdamW(trained, lr=self.learning_rate)

    def predictions(self, model, batch):
        tokens, labels = batch
        return model(**tokens).logits, labels

    def loss(self, model, batch):
        return F.cross_entropy(*self.predictions(model, batch))
