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
# A small corpus is gone through many times, and needs fresh masks for each.
kilobytes=$(du -skL -- "$corpus" 2>/dev/null | cut -f1) || kilobytes=100000
passes=$((kilobytes < 400 ? 40 : 16000 / kilobytes + 1))

run vocab input="$corpus" out="$out/vocab" size=2048
run preprocess input="$corpus" out="$out/shards" tokenizer="$out/vocab" seq_len=24 dupe_factor=$passes \
    validation_share=0.05 validation_tokens=20000
run inspect data="$out/shards" rows=2
run pretrain data="$out/shards" out="$out/run" model=tiny device=cpu nproc=2 zero=2 model.dropout=0 \
    steps="${DEMO_STEPS:-1500}" batch_size=128 optimizer.lr=1.5e-3 warmup=0.1 decay_power=0.5 validation.every=300
run export checkpoint="$out/run" out="$out/exported"

if [[ ${CORPUS:-} ]]; then
    printf '%s\n' "It was one of [MASK] first." "He said that it would [MASK] the same." >"$out/masks.txt"
else
    printf '%s\n' "If the key is not found, an exception is [MASK]." "The method should [MASK] a string." \
        "For [MASK], a list is a mutable sequence." >"$out/masks.txt"
fi
run fill-mask init="$out/exported" input="$out/masks.txt" device=cpu
printf '\nA model that ignored the context would stay at the unigram_loss above. Everything is in %s.\n' "$out"
