#!/bin/bash
# The real pipeline at a small size, on the CPU. `make demo` runs it; CORPUS names a text of your own.
set -euo pipefail
mkdir -p runs
out=$(mktemp -d runs/demo-XXXX)

run() {
    printf '\n$ bertforge %s\n' "$*"
    bertforge "$@" offline=true
}

corpus=${CORPUS:-$out/python-reference.jsonl}
[[ ${CORPUS:-} ]] || python demo/python_reference.py >"$corpus"
run vocab input="$corpus" out="$out/vocab" size=2048
run preprocess input="$corpus" out="$out/shards" tokenizer="$out/vocab" seq_len=48 dupe_factor=2 \
    validation_share=0.05 validation_tokens=20000
run inspect data="$out/shards" rows=2
run pretrain data="$out/shards" out="$out/run" model=tiny recipe=fast device=cpu nproc=2 zero=2 \
    steps="${DEMO_STEPS:-800}" batch_size=48 validation.every=100
run export checkpoint="$out/run" out="$out/exported"

if [[ ${CORPUS:-} ]]; then
    printf '%s\n' "It was one of [MASK] first." "He said that it would [MASK] the same." >"$out/masks.txt"
else
    printf '%s\n' "If the key is not found, an exception is [MASK]." "The method should [MASK] a string." \
        "For [MASK], a list is a mutable sequence." >"$out/masks.txt"
fi
run fill-mask init="$out/exported" input="$out/masks.txt" device=cpu
run report "$out/run"
