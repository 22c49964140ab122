"""`fastgrpo export`: saves or uploads a trained adapter, as a merged model or as GGUF files."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from fastgrpo import export
from fastgrpo.cli import trained
from fastgrpo.export import gguf_file
from fastgrpo.policy.loading import check_name
from fastgrpo.runs.run import run_folder
from fastgrpo.util.text import printable

_FOLDERS = {"merged_16bit": "merged", "merged_4bit": "merged-4bit", "lora": "adapter"}
_SAVE_METHODS = tuple(_FOLDERS)


def run(argv: Sequence[str]) -> None:
    args = _parse(argv)
    is_gguf = args.to[0] not in _SAVE_METHODS
    model = trained.load(args)
    if args.push_to_hub:
        private = args.private or None
        if is_gguf:
            export.push_to_hub_gguf(
                model, args.push_to_hub, quantization_method=args.to, private=private
            )
        else:
            export.push_to_hub_merged(
                model, args.push_to_hub, save_method=args.to[0], private=private, dtype=args.dtype
            )
        print(printable(f"Uploaded to {args.push_to_hub}"))
        return
    files: list[Path] = []
    if is_gguf:
        files = (
            export.save_pretrained_gguf(model, args.output_dir, quantization_method=args.to) or []
        )
    else:
        export.save_pretrained_merged(
            model, args.output_dir, save_method=args.to[0], dtype=args.dtype
        )
    print(printable(f"Wrote {', '.join(map(str, files)) or args.output_dir}"))


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="fastgrpo export",
        description="Write a trained adapter as a merged model or as GGUF files, and check them.",
    )
    trained.add_flags(parser)
    forms = "merged_16bit (default), merged_4bit or lora; or GGUF quantisation methods, such as q8_0, f16 and q4_k_m"
    parser.add_argument("--to", nargs="+", default=["merged_16bit"], metavar="FORM", help=forms)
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
    parser.add_argument("--private", action="store_true", help="make a new repository private")
    args = trained.parse(parser, argv)
    if not (args.output_dir or args.push_to_hub):
        if not (folder := Path(args.model).expanduser()).is_dir():
            check_name(args.model)
            parser.error(
                f"{args.model} is no folder here, so say where to write with --output-dir."
            )
        # Not inside a checkpoint, which a later one may replace.
        suffix = f"-{folder.resolve().name}" * (run_folder(folder) != folder)
        args.output_dir = run_folder(folder) / (_FOLDERS.get(args.to[0], "gguf") + suffix)

    if not (len(args.to) == 1 and args.to[0] in _SAVE_METHODS):
        try:
            gguf_file.checked_methods(args.to)
        except ValueError as error:
            raise ValueError(
                f"--to takes one of {', '.join(_SAVE_METHODS)}, or GGUF methods. {error}"
            ) from None
    return args
