"""Molecular dynamics of water in ASE, with PaiNN's forces from ONNX Runtime and ortweld.

    pip install ".[cpu,torch]" ase schnetpack
    python examples/dynamics.py

The weights are random, so this is no real water. Every step's forces are compared with PyTorch's.
"""

import logging
import os
import sys
import typing

os.environ["PYTORCH_JIT"] = "0"  # SchNetPack's scripted sums would fix the number of atoms

import numpy as np
import torch
from ase import units
from ase.build import molecule
from ase.calculators.calculator import Calculator, all_changes
from ase.md.verlet import VelocityVerlet
from ase.neighborlist import neighbor_list

import ortweld
import ortweld.torch

CUTOFF = 5.0  # in angstroms
STEPS = 10
TOLERANCE = 1e-5
AXES = {"positions": {0: "N"}, "numbers": {0: "N"}, "pairs": {1: "E"}, "shifts": {0: "E"}}


class PaiNN(torch.nn.Module):
    def __init__(self):
        super().__init__()
        # SchNetPack 2.1 imports a name that PyTorch no longer has.
        torch.utils.data.dataloader.T_co = typing.TypeVar("T_co", covariant=True)
        from schnetpack import nn, representation

        self.body = representation.PaiNN(
            128, 3, nn.GaussianRBF(20, CUTOFF), nn.CosineCutoff(CUTOFF)
        )
        self.head = nn.build_mlp(128, 1)

    def forward(self, positions, numbers, pairs, shifts):
        positions.requires_grad_()
        i, j = pairs[0], pairs[1]
        vectors = positions[j] - positions[i] + shifts
        atoms = self.body({"_atomic_numbers": numbers, "_Rij": vectors, "_idx_i": i, "_idx_j": j})
        energy = self.head(atoms["scalar_representation"]).sum()
        return energy, -torch.autograd.grad(energy, positions)[0]


class SessionCalculator(Calculator):
    """Needs no PyTorch."""

    implemented_properties = ("energy", "forces")

    def __init__(self, session):
        super().__init__()
        self.session = session

    def calculate(self, atoms=None, properties=None, system_changes=all_changes):
        super().calculate(atoms, properties, system_changes)
        energy, forces = self.session.run(["energy", "forces"], arrays_of(self.atoms))
        self.results = {"energy": float(energy), "forces": forces.astype(float)}


def arrays_of(atoms):
    i, j, cells = neighbor_list("ijS", atoms, CUTOFF)
    return {
        "positions": atoms.positions.astype(np.float32),
        "numbers": atoms.numbers.astype(np.int64),
        "pairs": np.stack([i, j]).astype(np.int64),
        "shifts": (cells @ atoms.cell.array).astype(np.float32),
    }


def tensors_of(atoms):
    return {name: torch.from_numpy(array) for name, array in arrays_of(atoms).items()}


def water(molecules_to_a_side):
    atoms = molecule("H2O", cell=[3.1] * 3, pbc=True).repeat(molecules_to_a_side)
    atoms.rattle(0.08, seed=0)
    noise = np.random.default_rng(0).standard_normal((len(atoms), 3))
    atoms.set_momenta(noise * np.sqrt(atoms.get_masses()[:, None] * units.kB * 300))
    return atoms


def main():
    logging.disable(logging.WARNING)  # SchNetPack turns on every library's log
    torch.manual_seed(0)
    painn = PaiNN().eval()
    model = ortweld.torch.export(
        painn, tensors_of(water(2)), AXES, output_names=["energy", "forces"]
    )
    welded = ortweld.rewrite(model, "cpu").model

    atoms = water(4)
    atoms.calc = SessionCalculator(ortweld.InferenceSession(welded.SerializeToString()))
    print("step  pairs  total energy [eV]  error of the forces")
    for step, _ in enumerate(VelocityVerlet(atoms, 0.5 * units.fs).irun(STEPS)):
        inputs = tensors_of(atoms)
        expected = painn(**inputs)[1].numpy()
        error = np.linalg.norm(atoms.get_forces() - expected) / np.linalg.norm(expected)
        print(f"{step:4} {len(inputs['shifts']):6} {atoms.get_total_energy():18.4f} {error:20.1e}")
        if not error <= TOLERANCE:
            sys.exit("the forces differ from PyTorch's")


if __name__ == "__main__":
    main()
