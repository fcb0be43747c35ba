#!/usr/bin/env bash
# Measures this machine into build/DEVICE.jsonl, and rewrites the manual's tables from that.
# usage: benchmarks/run.sh cpu|cuda
set -euo pipefail
device=$1
cd "$(dirname "$0")"
results=../build/$device.jsonl
mkdir -p ../build
rm -f "$results"

measure() { python "$1.py" "$device" "${@:2}" --save "$results"; }
on_one_thread() { OMP_NUM_THREADS=1 measure "$@"; }

graphs=(gcn sage gat)
networks=(gatv2 graph_transformer interaction edge_conv particle_net egnn tensor_product link_scores
  lift_splat)
measure scatter small
if [[ $device == cpu ]]; then
  measure published "${graphs[@]}" minilm piper smollm
  measure rows "${networks[@]}"
  on_one_thread experts {float32,bf16}:{1,16,512} rgcn
  measure fusion where_sqrt softplus select_elementwise cond_elementwise
  on_one_thread small_models fast
  on_one_thread bags sum
  on_one_thread scatter_spellings rotary
  on_one_thread standard_ops gcn_dynamo sage_max_dynamo index_add
  measure memory gcn_dynamo gatv2 interaction
else
  measure published "${graphs[@]}"
  measure rows "${networks[@]}" raft_lookup dgcnn gmm
  on_one_thread experts {float32,bf16}:{1,16,512,4096} rgcn
  measure device_loops decoder
fi
if [[ -d ../build/force_fields ]]; then on_one_thread force_fields; fi
python tables.py "$results"
