#!/usr/bin/env bash
# Installs the wheel, the sdist or a git URL in a clean environment outside the checkout, and trains there.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
uv=("$root/.venv/bin/uv" --quiet --system-certs)
cd "$(mktemp -d)"
trap 'rm -rf "$PWD"' EXIT

case $1 in
    git) source="git+file://$root" ;;
    *) "${uv[@]}" build "--$1" --out-dir dist "$root" && source=$(echo dist/fastgrpo-*) ;;
esac
"$PYTHON" -m venv env
env/bin/pip install --quiet "$TORCH"
"${uv[@]}" pip install --python env "$source"

printf 'question,answer\nWhat is 2 + 2?,4\n' > data.csv
FASTGRPO_STRICT=1 env/bin/fastgrpo train --data data.csv --max-steps 1 --max-completion-length 4 --output-dir out
ls env/lib/*/site-packages/fastgrpo/py.typed out/adapter_model.safetensors out/report.html
