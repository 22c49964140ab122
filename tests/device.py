"""The same tests run on a GPU when there is one."""

import torch

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
