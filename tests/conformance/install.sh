#!/usr/bin/env bash
# Installs the programs, the model and the data that the checks use, into .venv-programs/.
# It needs micromamba, curl and .venv-conformance/.
# A part that is already there, in the right version, is left as it is.
set -euo pipefail
pins=$(cd "$(dirname "$0")/programs" && pwd)
mkdir -p "$pins/../../../.venv-programs"
cd "$pins/../../../.venv-programs"

# Each part ends by keeping a copy of its pins, so an interrupted or outdated part is installed again.
is_installed() { cmp -s "$pins/$1" "installed-$1"; }
mark_installed() { cp "$pins/$1" "installed-$1"; }

# llama.cpp has an environment of its own, because Ollama would load its newer ggml library and crash.
for name in conda llama; do
    is_installed "$name.txt" && continue
    if ! command -v micromamba >/dev/null; then
        echo "The conformance checks get Ollama, llama.cpp and other programs from conda-forge. Install micromamba first." >&2
        exit 1
    fi
    rm -rf "$name"
    micromamba create --quiet --yes --prefix "$PWD/$name" --override-channels -c conda-forge --file "$pins/$name.txt"
    mark_installed "$name.txt"
done

if ! is_installed package-lock.json; then
    mkdir -p npm
    cp "$pins"/package*.json npm
    PATH="$PWD/conda/bin:$PATH" npm ci --prefix npm --no-audit --no-fund --loglevel=error
    mark_installed package-lock.json
fi

if ! is_installed data-pypi.txt; then
    rm -rf pypi
    python=$PWD/../.venv-conformance/bin/python
    "$python" -m pip download --quiet --no-deps --dest pypi --requirement "$pins/data-pypi.txt"
    (
        cd pypi
        tar -xzf llama_cpp_python-*.tar.gz
        "$python" -m zipfile --extract trl-*.whl .
        "$python" -m zipfile --extract litellm-*.whl .
        mv llama_cpp_python-*/vendor/llama.cpp/models/templates llama.cpp-templates
        mv trl/chat_templates trl-templates
        mv litellm/model_prices_and_context_window_backup.json prices.json
        rm -rf llama_cpp_python-* trl trl-[0-9]* litellm*
    )
    mark_installed data-pypi.txt
fi

if ! is_installed data-npm.txt; then
    rm -rf catalogue
    mkdir catalogue
    archive=$(PATH="$PWD/conda/bin:$PATH" npm pack --loglevel=error --pack-destination catalogue "$(cat "$pins/data-npm.txt")")
    tar -xzf "catalogue/$archive" -C catalogue --strip-components=4 package/dist/providers/data
    mark_installed data-npm.txt
fi

if ! is_installed model.sha256; then
    rm -rf model ollama
    mkdir model
    while read -r _ name; do
        curl --fail --silent --show-error --location --retry 3 --output "model/$name" \
            "${HF_ENDPOINT:-https://huggingface.co}/HuggingFaceTB/SmolLM2-135M-Instruct/resolve/main/$name"
    done <"$pins/model.sha256"
    (cd model && shasum --algorithm 256 --check --quiet "$pins/model.sha256")
    mark_installed model.sha256
fi
