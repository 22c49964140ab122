"""`fastgrpo export`: saves or uploads a trained adapter, as a merged model or as GGUF files."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from torch import nn

from fastgrpo import export
from fastgrpo.cli import trained
from fastgrpo.export import gguf_file
from fastgrpo.policy.loading import check_name
from fastgrpo.policy.policy import Policy
from fastgrpo.runs.folder import RunFolder
from fastgrpo.settings.declaring import filled
from fastgrpo.settings.model import ModelSettings
from fastgrpo.util.text import printable

# The forms other than GGUF, each with the name of its default folder.
_FOLDERS = {"merged_16bit": "merged", "merged_4bit": "merged-4bit", "lora": "adapter"}


def run(argv: Sequence[str]) -> None:
    parser = _parser()
    args, given = trained.parse(parser, argv, {})
    if not (args.output_dir or args.push_to_hub):
        args.output_dir = _default_folder(parser, args.model, form=args.to[0])
    _check_forms(args.to)
    settings = filled(ModelSettings, given)
    model = trained.load(settings, on_cpu=args.cpu)
    if args.push_to_hub:
        _upload(model, args, settings.dtype)
    else:
        _write(model, args, settings.dtype)


def _upload(model: nn.Module, args: argparse.Namespace, dtype: str | None) -> None:
    repository = args.push_to_hub
    private = args.private or None
    if args.to[0] in _FOLDERS:
        export.push_to_hub_merged(
            model,
            repository,
            save_method=args.to[0],
            private=private,
            dtype=dtype,
            force=args.force,
        )
    else:
        export.push_to_hub_gguf(
            model, repository, None, _methods(args.to), private=private, force=args.force
        )
    print(printable(f"Uploaded to {repository}{_which_step(model)}"))


def _write(model: nn.Module, args: argparse.Namespace, dtype: str | None) -> None:
    written = args.output_dir
    if args.to[0] in _FOLDERS:
        export.save_pretrained_merged(
            model, args.output_dir, save_method=args.to[0], dtype=dtype, force=args.force
        )
    else:
        files = export.save_pretrained_gguf(
            model, args.output_dir, None, _methods(args.to), force=args.force
        )
        if files:
            written = ", ".join(map(str, files))
    print(printable(f"Wrote {written}{_which_step(model)}"))


def _which_step(model: nn.Module) -> str:
    step = Policy.of(model).run.step
    return f", with the weights of step {step:,}" if step else ""


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="fastgrpo export",
        description="Write a trained adapter as a merged model or as GGUF files, and check them.",
    )
    parser.add_argument(
        "--to",
        nargs="+",
        default=["merged_16bit"],
        metavar="FORM",
        help="merged_16bit (default), merged_4bit or lora; gguf, for the smallest of q8_0, f16 and "
        "f32 that keeps the training; or GGUF quantisation methods, such as q8_0 and q4_k_m",
    )
    parser.add_argument(
        "--force", action="store_true", help="write a form even if it rounds the training away"
    )
    where = parser.add_mutually_exclusive_group()
    where.add_argument(
        "--output-dir",
        metavar="FOLDER",
        help="default: merged, gguf or adapter, inside the run's folder",
    )
    where.add_argument(
        "--push-to-hub",
        metavar="YOU/NAME",
        help="a Hub repository; needs HF_TOKEN or a saved login",
    )
    parser.add_argument(
        "--private", action="store_true", help="upload only to a private repository"
    )
    return parser


def _default_folder(parser: argparse.ArgumentParser, model: str, form: str) -> Path:
    folder = Path(model).expanduser()
    if not folder.is_dir():
        check_name(model)
        parser.error(f"{model} is no folder here, so say where to write with --output-dir.")
    root = RunFolder.around(folder).path
    name = _FOLDERS.get(form, "gguf")
    if root != folder:
        # A checkpoint's export goes beside it, since a later checkpoint may replace it.
        name += f"-{folder.resolve().name}"
    return root / name


def _methods(forms: list[str]) -> list[str] | None:
    return None if forms == ["gguf"] else forms


def _check_forms(forms: list[str]) -> None:
    if len(forms) == 1 and forms[0] in _FOLDERS:
        return
    try:
        gguf_file.checked_methods(_methods(forms))
    except ValueError as error:
        raise ValueError(
            f"--to takes one of {', '.join(_FOLDERS)}, gguf, or GGUF methods. {error}"
        ) from None
