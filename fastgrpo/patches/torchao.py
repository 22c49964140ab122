"""Lets PEFT attach adapters beside a torchao that is too old for it, as on Colab and Kaggle."""

import sys

from peft import import_utils


def ignore_old_torchao() -> None:
    """Make PEFT treat a torchao that it refuses as not installed, as its later releases do.

    Some releases raise an ImportError for every unquantised layer, whether or not the model uses
    torchao. The change lasts for the whole process, so that it also covers the adapters that the
    user attaches.
    """
    is_available = vars(import_utils)["is_torchao_available"]
    try:
        is_available()
    except ImportError:
        for name, module in list(sys.modules.items()):
            is_peft = name.partition(".")[0] == "peft"
            if is_peft and getattr(module, "is_torchao_available", None) is is_available:
                vars(module)["is_torchao_available"] = lambda: False
