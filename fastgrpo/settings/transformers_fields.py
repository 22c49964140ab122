"""What the fields of transformers' `TrainingArguments` are, where no group of ours declares them.

Their types, defaults and help come from the installed release, which may lack some of these names.
"""

import dataclasses
import functools
import operator
from typing import Any

from fastgrpo.settings.declaring import Setting, Trait

# Most of transformers' hundred fields neither change what is learned nor belong in the help.
_USUAL = Trait.INCIDENTAL | Trait.UNLISTED

TRAITS = {
    "max_steps": Trait.READ_AT_START | Trait.CARD,
    "num_train_epochs": Trait.READ_AT_START,
    "lr_scheduler_type": Trait.READ_AT_START | Trait.UNLISTED,
    "warmup_steps": Trait.READ_AT_START | Trait.UNLISTED,
    "warmup_ratio": Trait.NONE,
    "seed": Trait.CARD,
    "data_seed": _USUAL | Trait.READ_AT_START,
    "eval_steps": Trait.READ_AT_START | Trait.INCIDENTAL,
    "max_grad_norm": Trait.UNLISTED,
    "optim": Trait.OPTIMIZER | Trait.UNLISTED,
    "optim_args": _USUAL | Trait.OPTIMIZER,
    "weight_decay": Trait.OPTIMIZER | Trait.UNLISTED,
    "adam_beta1": Trait.OPTIMIZER | Trait.UNLISTED,
    "adam_beta2": Trait.OPTIMIZER | Trait.UNLISTED,
    "adam_epsilon": _USUAL | Trait.OPTIMIZER,
    "fp16": _USUAL | Trait.FIXED,
    "bf16": _USUAL | Trait.FIXED,
    "activation_checkpointing": _USUAL | Trait.FIXED,
    "use_cpu": _USUAL | Trait.FIXED | Trait.NOT_KEPT,
    "local_rank": _USUAL | Trait.NOT_COMPARED,
    "disable_tqdm": _USUAL | Trait.FIXED,
    "run_name": _USUAL | Trait.NOT_COMPARED,
    "logging_dir": _USUAL | Trait.NOT_COMPARED | Trait.NETWORK,
    "resume_from_checkpoint": Trait.NOT_KEPT | Trait.NOT_COMPARED,
    "save_total_limit": Trait.INCIDENTAL,
    "push_to_hub": _USUAL | Trait.NETWORK,
    "hub_token": _USUAL | Trait.SECRET,
    "push_to_hub_token": _USUAL | Trait.SECRET,
}

WHY_NO_SHARDING = (
    "it needs the same micro-batches on every rank, and here each rank makes its own. For a model "
    "too big for one GPU, call fastgrpo.patch() and use TRL's GRPOTrainer with DeepSpeed"
)
# The trainer would have to ignore these fields, for these reasons.
REFUSED = {
    "deepspeed": WHY_NO_SHARDING,
    "fsdp": WHY_NO_SHARDING,
    "auto_find_batch_size": "micro-batches already follow free memory, or max_tokens_per_batch",
    "torch_compile": "packed batches change shape at every step",
    "use_liger_kernel": "the head is already fused",
    "label_smoothing_factor": "GRPO has no labels",
    "remove_unused_columns": "every column goes to the reward functions",
    "dataloader_num_workers": "prompts are read in the training process",
    "gradient_checkpointing_kwargs": "checkpointing is always the non-reentrant kind",
    "activation_checkpointing_kwargs": "checkpointing is always the non-reentrant kind",
}


def as_setting(field: dataclasses.Field[Any]) -> Setting:
    """One of transformers' fields, with those of its types that a flag or a file can give."""
    setting = Setting.of(field)
    if field.name == "resume_from_checkpoint":  # transformers declares only a path.
        description = "Resume from the newest complete checkpoint in --output-dir, or from X."
        setting = dataclasses.replace(setting, annotation=bool | str, help=description)
    kinds = sorted(setting.kinds or {str}, key=str)
    return dataclasses.replace(
        setting,
        annotation=functools.reduce(operator.or_, kinds),
        traits=setting.traits | TRAITS.get(field.name, _USUAL),
    )
