"""The equations, in plain loops. Nothing here imports the package."""

import itertools
import math

import numpy as np


def sparsity_curve(rows):
    """Eqs. 2 and 3 of the PCS paper."""
    ordered = [sorted(abs(float(value)) for value in row) for row in rows]
    return sorted(sum(row[j] for row in ordered) / len(ordered) for j in range(len(ordered[0])))


def paper_k(curve):
    """Eqs. 4 and 5: how many values lie above the largest step."""
    steps = [curve[j + 1] - curve[j] for j in range(len(curve) - 1)]
    return len(curve) - (steps.index(max(steps)) + 1)


def pcs(row, order, matrix, blocks, m):
    """Eqs. 7 to 9, with zero padding, and one more row of D for the first m mod b blocks."""
    ordered = [float(row[j]) for j in order] + [0.0] * (len(matrix[0]) * blocks - len(order))
    out = []
    for i in range(blocks):
        for line in matrix[: m // blocks + (i < m % blocks)]:
            out.append(sum(d * x for d, x in zip(line, ordered[i::blocks], strict=True)))
    return out


def fisher(descriptors, weights, means, variances, temperature=1, min_posterior=0):
    u, v = np.zeros(means.shape), np.zeros(means.shape)
    for x in descriptors.astype(float):
        z = (x - means) / np.sqrt(variances)
        logs = [
            math.log(w) - 0.5 * np.log(s).sum() - 0.5 * d @ d for w, s, d in zip(weights, variances, z, strict=True)
        ]
        logs = np.array(logs) / temperature
        q = np.exp(logs - np.logaddexp.reduce(logs))
        q[q < min_posterior * q.max()] = 0
        for k, w in enumerate(weights):
            u[k] += q[k] * z[k] / (len(descriptors) * math.sqrt(w))
            v[k] += q[k] * (z[k] ** 2 - 1) / (len(descriptors) * math.sqrt(2 * w))
    return np.concatenate([u.ravel(), v.ravel()])


def sift(image, top, left, size, window=1.5):
    """One descriptor of an image that is already smooth, from a frame that lies `size` inside its edges."""
    gy, gx = np.gradient(image.astype(float))
    out = np.zeros((4, 4, 8))
    offsets = range(1 - size, size)
    gauss = [np.mean([math.exp(-0.5 * ((d / size - (b - 1.5)) / window) ** 2) for d in offsets]) for b in range(4)]
    for row, column in np.ndindex(4, 4):
        for dy in offsets:
            for dx in offsets:
                y, x = top + row * size + dy, left + column * size + dx
                turn = math.atan2(gy[y, x], gx[y, x]) % math.tau * 8 / math.tau
                mass = math.hypot(gy[y, x], gx[y, x]) * (1 - abs(dy) / size) * (1 - abs(dx) / size)
                mass *= gauss[row] * gauss[column]
                out[row, column, int(turn) % 8] += mass * (1 - turn % 1)
                out[row, column, (int(turn) + 1) % 8] += mass * (turn % 1)
    clamped = np.minimum(out.ravel() / np.linalg.norm(out), 0.2)
    return clamped / np.linalg.norm(clamped)


def svm_objective(rows, signs, w, b, costs, squared):
    """liblinear's objective. `costs` is C, or C for each row."""
    slack = np.maximum(1 - signs * (rows.astype(float) @ w + b), 0) * (signs != 0)
    return 0.5 * (w @ w + b * b) + np.sum(costs * slack ** (2 if squared else 1))


def spike_slab_costs(atoms, signal, classes, own, prior):
    """Return the cost of every support under one class's hypothesis, from the densities themselves."""
    noise, costs = prior["noise"], {}
    kinds = ["own" if label == own else "other" for label in classes]
    ridges = np.array([prior[f"{kind}_ridge"] for kind in kinds])
    odds = np.sqrt(2 * np.pi * noise / ridges * np.exp([-prior[f"{kind}_penalty"] / noise for kind in kinds]))
    kappas = odds / (1 + odds)
    sums = np.array([classes == label for label in set(classes) - {own}]) * math.sqrt(prior["tie"])
    design = np.vstack([atoms.T, sums, np.diag(np.sqrt(ridges))])
    target = np.pad(signal, (0, len(design) - len(signal)))
    for support in map(np.array, itertools.product([False, True], repeat=len(atoms))):
        fit = design[:, support] @ np.linalg.lstsq(design[:, support], target)[0]
        prices = np.where(support, np.log(2 * np.pi * noise / ridges) - 2 * np.log(kappas), -2 * np.log1p(-kappas))
        costs[tuple(support)] = ((target - fit) ** 2).sum() + noise * prices.sum()
    return costs
