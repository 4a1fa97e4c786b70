"""Turns `emberfl job export --trainable` into a peft adapter: python to_peft.py FILE FOLDER"""

import sys
from pathlib import Path

from notes_task import BASE, HEAD, LORA
from peft import LoraConfig
from safetensors.torch import load_file, save_file


def write_adapter(export, folder):
    config = LoraConfig(
        **LORA, task_type="SEQ_CLS", modules_to_save=list(HEAD), base_model_name_or_path=BASE
    )
    config.save_pretrained(folder)
    # In a model the adapter's name, "default", is part of each key. In peft's files it is not.
    tensors = {name.replace(".default.", "."): t for name, t in load_file(export).items()}
    save_file(tensors, Path(folder, "adapter_model.safetensors"))


if __name__ == "__main__":
    write_adapter(*sys.argv[1:])
