#!/usr/bin/env bash
# Measures this machine into results/DEVICE.json, and rewrites the manual's tables from that.
# usage: benchmarks/run.sh cpu|cuda
set -euo pipefail
device=$1
cd "$(dirname "$0")"
results=results/$device.json
mkdir -p results
rm -f "$results"

if [[ -d ../build/force_fields ]]; then
  OMP_NUM_THREADS=1 python force_fields.py "$device" --save "$results"
fi
published=(gcn sage gat minilm piper)
if [[ $device == cpu ]]; then published+=(smollm); fi
python published.py "$device" "${published[@]}" --save "$results"
python rows.py "$device" gatv2 graph_transformer interaction edge_conv particle_net egnn \
  tensor_product link_scores lift_splat --save "$results"
python scatter.py "$device" small --save "$results"
if [[ $device == cpu ]]; then
  python fusion.py cpu where_sqrt softplus select cond --save "$results"
fi
python tables.py "$results"
