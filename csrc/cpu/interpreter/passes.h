// The steps from a graph to bytecode. compiler.cc has their order. None changes a result's bits.
#pragma once

#include "cpu/interpreter/bytecode.h"

namespace ortweld::cpu {

// Which steps the results need, and under which side of which select. The rest is dead.
Pass schedule(const Graph& graph);

// The live values, depth first from each output in turn, so that few are alive at once.
Graph remove_dead_values(Graph graph);

// Turns a reduction of a short axis into arithmetic on slices.
Graph unroll_reductions(const Graph& graph, int tile);

// Moves slices up through arithmetic and into loads, so that only what is read is computed.
Graph push_slices(const Graph& graph, int tile);

// Has strided slices of one value read its transposition. That is added after its readers, so
// remove_dead_values must follow.
void deinterleave(Graph& graph);

// Chooses how each move is made.
void plan_moves(Graph& graph, int tile);

// Gathers runs of float32 arithmetic, with the views that they read and their conversions of bf16,
// into register code.
void form_formulas(Graph& graph);

// Gives each value its place in the workspace, which values share if they are not alive together.
void allocate_buffers(Bytecode& code);

}  // namespace ortweld::cpu
