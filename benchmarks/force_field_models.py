"""Saves four published force fields, with their forces, for force_fields.py.

    pip install ase chgnet e3nn mace-torch schnetpack sevenn

Each gets an export, its inputs at two sizes, and the traced code that torch.compile is given. So
the machine that times them needs none of those packages. Their pins on one another and on PyTorch
conflict, and can be ignored: install with `--no-deps` what pip refuses.
"""

import argparse
import logging
import os
import sys
import typing
from pathlib import Path
from unittest import mock

os.environ["PYTORCH_JIT"] = "0"  # scripted helpers would fix the sizes

import numpy as np
import onnx
import torch
from ase.build import bulk, molecule
from ase.neighborlist import neighbor_list

import ortweld.torch

FOLDER = Path(__file__).parents[1] / "build" / "force_fields"
CELLS = {"small": (2, 2, 2), "large": (4, 4, 4), "check": (2, 2, 1)}
AXES = {
    **dict.fromkeys(("pos", "z"), (0, "N")),
    **dict.fromkeys(("shifts", "pairs", "image", "d2u"), (0, "E")),
    **{"edge_index": (1, "E"), "u2d": (0, "U"), "triples": (0, "T")},
}


def crystal(cells):
    """Rattled rock-salt MgO, with 8 atoms to a cell."""
    atoms = bulk("MgO", "rocksalt", a=4.21, cubic=True).repeat(cells)
    atoms.rattle(0.08, seed=0)
    return atoms


def water(cells):
    """At liquid density, with 24 atoms to a cell."""
    atoms = molecule("H2O", cell=[3.1] * 3, pbc=True).repeat([2 * count for count in cells])
    atoms.rattle(0.08, seed=0)
    return atoms


def periodic(atoms, cutoff):
    i, j, cells = neighbor_list("ijS", atoms, cutoff)
    return {
        "pos": torch.tensor(atoms.positions).float(),
        "z": torch.tensor(atoms.numbers),
        "edge_index": torch.tensor(np.stack([i, j])),
        "shifts": torch.tensor(cells @ atoms.cell.array).float(),
    }


def vectors(pos, edge_index, shifts):
    return pos[edge_index[1]] - pos[edge_index[0]] + shifts


def frozen(network):
    return network.eval().requires_grad_(False)


def plain_e3nn():
    import e3nn

    e3nn.set_optimization_defaults(jit_mode="eager")


def sevennet():
    """SevenNet-0 (11Jul2024), with its published weights."""
    plain_e3nn()
    from sevenn.util import load_checkpoint

    network = frozen(load_checkpoint("7net-0").build_model())
    network.set_is_batch_data(False)
    network.delete_module_by_key("force_output")
    network.key_grad, network.eval_type_map = None, False

    def feed(cells):
        given = periodic(crystal(cells), network.cutoff)
        return given | {"z": torch.tensor([network.type_map[int(z)] for z in given["z"]])}

    def energy(pos, z, edge_index, shifts):
        data = {"x": z, "edge_index": edge_index, "edge_vec": vectors(pos, edge_index, shifts)}
        return network(data)["inferred_total_energy"]

    return energy, feed


def mace():
    """The layout of MACE-MP-0 medium, with random weights."""
    plain_e3nn()
    from e3nn import o3
    from mace import modules

    block, elements = modules.RealAgnosticResidualInteractionBlock, 89
    network = modules.ScaleShiftMACE(
        r_max=6.0,
        num_bessel=10,
        num_polynomial_cutoff=5,
        max_ell=3,
        num_interactions=2,
        correlation=3,
        interaction_cls=block,
        interaction_cls_first=block,
        num_elements=elements,
        avg_num_neighbors=62.0,
        hidden_irreps=o3.Irreps("128x0e+128x1o"),
        MLP_irreps=o3.Irreps("16x0e"),
        radial_MLP=[64, 64, 64],
        atomic_energies=np.zeros(elements),
        atomic_numbers=list(range(1, elements + 1)),
        gate=torch.nn.functional.silu,
        atomic_inter_scale=0.8,
        atomic_inter_shift=0.16,
    )
    frozen(network)

    def energy(pos, z, edge_index, shifts):
        data = {
            "positions": pos,
            "edge_index": edge_index,
            "shifts": shifts,
            "cell": pos.new_zeros(3, 3),
            "node_attrs": torch.nn.functional.one_hot(z - 1, elements).to(pos.dtype),
            "batch": torch.zeros_like(z),
            "ptr": z.new_zeros(2),
        }
        return network(data, compute_force=False)["energy"]

    return energy, lambda cells: periodic(crystal(cells), 6.0)


def chgnet():
    """CHGNet 0.3.0, with its published weights."""
    sys.modules.setdefault("nvidia_smi", mock.Mock())  # it only chooses a GPU
    from chgnet.model import CHGNet, layers
    from pymatgen.io.ase import AseAtomsAdaptor

    network = frozen(CHGNet.load(use_device="cpu", verbose=False))

    def feed(cells):
        graph = network.graph_converter(AseAtomsAdaptor.get_structure(crystal(cells)))
        return {
            "pos": (graph.atom_frac_coord @ graph.lattice).detach(),
            "z": graph.atomic_number.long(),
            "pairs": graph.atom_graph.long(),
            "image": graph.neighbor_image,
            "lattice": graph.lattice.detach(),
            "d2u": graph.directed2undirected.long(),
            "u2d": graph.undirected2directed.long(),
            "triples": graph.bond_graph.long(),
        }

    def summed(data, owners, average=False, num_owner=None):
        """The package's own takes its size from a bincount, which cannot be traced."""
        return data.new_zeros(num_owner, data.shape[1]).index_add(0, owners, data)

    @mock.patch.object(layers, "aggregate", summed)
    def energy(pos, z, pairs, image, lattice, d2u, u2d, triples):
        ends = pos[pairs[:, 0]], pos[pairs[:, 1]]
        to_atoms, to_bonds, unit = network.bond_basis_expansion(*ends, u2d, image, lattice)
        angle = network.angle_basis_expansion(unit[triples[:, 2]], unit[triples[:, 4]])
        angle = network.angle_embedding(angle)
        atom, bond = network.atom_embedding(z - 1), network.bond_embedding(to_atoms)
        to_atoms, to_bonds = network.bond_weights_ag(to_atoms), network.bond_weights_bg(to_bonds)
        graph = torch.stack([triples[:, 0], triples[:, 1], triples[:, 3]], 1)
        for k, convolution in enumerate(network.atom_conv_layers):
            atom = convolution(atom, bond, to_atoms, pairs, d2u)
            if k < len(network.bond_conv_layers):
                bond = network.bond_conv_layers[k](atom, bond, to_bonds, angle, graph)
                angle = network.angle_layers[k](atom, bond, angle, graph)
        return network.mlp(network.readout_norm(atom))

    return energy, feed


def painn():
    """SchNetPack's PaiNN, with 128 features, 3 blocks and random weights."""
    # SchNetPack 2.1 imports a name that PyTorch no longer has.
    torch.utils.data.dataloader.T_co = typing.TypeVar("T_co", covariant=True)
    from schnetpack import nn, representation

    body = frozen(representation.PaiNN(128, 3, nn.GaussianRBF(20, 5.0), nn.CosineCutoff(5.0)))
    head = frozen(nn.build_mlp(128, 1))

    def energy(pos, z, edge_index, shifts):
        data = {"_atomic_numbers": z, "_Rij": vectors(pos, edge_index, shifts)}
        data |= {"_idx_i": edge_index[0], "_idx_j": edge_index[1]}
        return head(body(data)["scalar_representation"])

    return energy, lambda cells: periodic(water(cells), 5.0)


MODELS = {build.__name__: build for build in (sevennet, mace, chgnet, painn)}


def save(name):
    torch.manual_seed(0)
    energy_of, feed_of = MODELS[name]()

    @torch.enable_grad()
    def forces(pos, *others):
        pos = pos.detach().requires_grad_()
        energy = energy_of(pos, *others).sum()
        return -torch.autograd.grad(energy, pos)[0], energy.detach()

    feeds = {size: feed_of(cells) for size, cells in CELLS.items()}
    for size in ("small", "large"):
        np.savez_compressed(FOLDER / f"{name}.{size}.npz", **feeds[size])
    axes = {key: dict([AXES[key]]) for key in feeds["small"] if key in AXES}
    # The exporter is handed the very trace that torch.compile needs.
    with mock.patch.object(torch.onnx, "export", wraps=torch.onnx.export) as exporter:
        model = ortweld.torch.export(
            forces, feeds["small"], axes, output_names=["y", "energy"], check_inputs=feeds["check"]
        )
    onnx.save(model, FOLDER / f"{name}.onnx")
    traced = exporter.call_args.args[0]
    names = (node.target for node in traced.graph.find_nodes(op="get_attr"))
    constants = {each: getattr(traced, each).detach().clone() for each in names}
    torch.save({"code": traced.code, "constants": constants}, FOLDER / f"{name}.pt")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(MODELS))
    logging.disable(logging.WARNING)
    FOLDER.mkdir(parents=True, exist_ok=True)
    for name in parser.parse_args().names:
        save(name)
