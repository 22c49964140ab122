"""Joins the groups of settings, and finds settings by their traits."""

from dataclasses import dataclass

from fastgrpo.settings import transformers_fields
from fastgrpo.settings.batches import BatchSettings
from fastgrpo.settings.commands import CommandSettings
from fastgrpo.settings.data import DataSettings
from fastgrpo.settings.declaring import Trait, declared, having
from fastgrpo.settings.episodes import EpisodeSettings
from fastgrpo.settings.learning import LearningSettings
from fastgrpo.settings.logs import LogSettings
from fastgrpo.settings.loss import LossSettings
from fastgrpo.settings.model import ModelSettings
from fastgrpo.settings.rewards import RewardSettings
from fastgrpo.settings.sampling import SamplingSettings
from fastgrpo.settings.task import TaskSettings
from fastgrpo.settings.teaching import TeachingSettings
from fastgrpo.settings.warm_start import WarmStartSettings


# A dataclass has the fields of its last base first, and the help and the card keep that order.
@dataclass
class TrainingSettings(
    LogSettings,
    EpisodeSettings,
    TeachingSettings,
    RewardSettings,
    LossSettings,
    SamplingSettings,
    BatchSettings,
    LearningSettings,
):
    """The fields that `GRPOConfig` adds to transformers' own, or declares differently."""


@dataclass
class Job(ModelSettings, WarmStartSettings, TaskSettings, DataSettings, CommandSettings):
    """The model, the data and the task of a command. A Python program passes these as objects."""


OWN_SETTINGS = {**declared(Job), **declared(TrainingSettings)}


def names_with(traits: Trait) -> list[str]:
    """The names of all settings that have any of these traits, transformers' own included."""
    theirs = [name for name, own in transformers_fields.TRAITS.items() if own & traits]
    return [*having(traits, OWN_SETTINGS), *theirs]
