"""Solvers and simulations that mix NumPy, SciPy and plain Python. `make_NAME_inputs` gives the arguments of `NAME`."""

import collections
import dataclasses
import io
import logging
import math

import numpy as np
import scipy.integrate
import scipy.linalg
import scipy.optimize
import scipy.sparse
import scipy.sparse.linalg
import scipy.spatial
import scipy.special


def fit_logistic_regression(features, labels, history):
    def compute_loss(weights):
        logits = features @ weights
        loss = np.mean(np.logaddexp(0, logits) - labels * logits) + 0.01 * weights @ weights
        gradient = features.T @ (scipy.special.expit(logits) - labels) / len(labels) + 0.02 * weights
        return loss, gradient

    initial = np.zeros(features.shape[1])
    result = scipy.optimize.minimize(
        compute_loss, initial, jac=True, method="L-BFGS-B", callback=lambda weights: history.append(weights.copy())
    )
    accuracy = np.mean((features @ result.x > 0) == labels)
    return result.x, float(accuracy), result.nit


def make_fit_logistic_regression_inputs(large):
    generator = np.random.default_rng(0)
    features = generator.normal(size=(100_000 if large else 60, 8))
    return features, (features[:, 0] + generator.normal(size=len(features)) > 0).astype(float), []


def integrate_reaction_diffusion(initial, diffusivity):
    def compute_derivative(time, u):
        laplacian = np.roll(u, 1) - 2 * u + np.roll(u, -1)
        return diffusivity * laplacian + u * (1 - u) + 0.1 * math.sin(time)

    solution = scipy.integrate.solve_ivp(compute_derivative, (0, 2), initial, t_eval=np.linspace(0, 2, 5))
    if not solution.success:
        raise RuntimeError(solution.message)
    return solution.y.mean(axis=0), solution.y[:, -1], solution.nfev


def make_integrate_reaction_diffusion_inputs(large):
    return np.random.default_rng(1).uniform(0.1, 0.9, 100_000 if large else 32), 0.5


def solve_poisson(source):
    size = len(source)
    spacing = 1 / (size + 1)
    difference = scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(size, size))
    laplacian = scipy.sparse.kronsum(difference, difference, format="csc")
    potential = np.zeros((size + 2, size + 2))
    potential[1:-1, 1:-1] = scipy.sparse.linalg.spsolve(laplacian, spacing**2 * source.ravel()).reshape(size, size)
    field_y, field_x = np.gradient(potential, spacing)
    return potential, 0.5 * np.sum(field_x**2 + field_y**2) * spacing**2


def make_solve_poisson_inputs(large):
    return (np.random.default_rng(2).normal(size=(150, 150) if large else (8, 8)),)


def solve_conjugate_gradient(matrix, right_side, logger):
    solution = np.zeros_like(right_side)
    residual = right_side.copy()
    direction = residual.copy()
    squared_norm = residual @ residual
    for iteration in range(100):
        product = matrix @ direction
        step = squared_norm / (direction @ product)
        solution += step * direction
        residual -= step * product
        previous_norm = squared_norm
        squared_norm = residual @ residual
        logger.info("iteration %d: residual %.2e", iteration, np.sqrt(squared_norm))
        if squared_norm < 1e-10:
            return solution, iteration
        direction = residual + squared_norm / previous_norm * direction
    raise ArithmeticError("no convergence in 100 iterations")


def make_solve_conjugate_gradient_inputs(large):
    size = 200_000 if large else 40
    matrix = scipy.sparse.diags_array([-1.0, 4.0, -1.0], offsets=[-1, 0, 1], shape=(size, size), format="csr")
    logger = logging.Logger("solver")
    logger.addHandler(logging.StreamHandler(io.StringIO()))
    return matrix, np.random.default_rng(3).normal(size=size), logger


def price_asian_option(generator, path_count, strike, volatility=0.2, rate=0.03):
    time_step = 1 / 12
    shocks = generator.standard_normal((path_count, 12))
    increments = (rate - volatility**2 / 2) * time_step + volatility * math.sqrt(time_step) * shocks
    prices = 100 * np.exp(np.cumsum(increments, axis=1))
    payoffs = math.exp(-rate) * np.maximum(prices.mean(axis=1) - strike, 0)
    return {"price": payoffs.mean(), "error": scipy.special.ndtri(0.975) * payoffs.std(ddof=1) / path_count**0.5}


def make_price_asian_option_inputs(large):
    return np.random.default_rng(4), 200_000 if large else 50, 101.0


def sweep_ising_model(spins, temperature, magnetizations):
    rows, columns = np.indices(spins.shape)
    for _ in range(3):
        for parity in (0, 1):
            neighbors = sum(np.roll(spins, shift, axis) for shift in (-1, 1) for axis in (0, 1))
            is_accepted = np.random.random(spins.shape) < np.exp(-2 * spins * neighbors / temperature)
            spins[is_accepted & ((rows + columns) % 2 == parity)] *= -1
        magnetizations.append(spins.mean())


def make_sweep_ising_model_inputs(large):
    return np.random.default_rng(5).choice([-1, 1], (512, 512) if large else (8, 8)), 2.3, []


@dataclasses.dataclass
class KalmanFilter:
    mean: np.ndarray
    covariance: np.ndarray
    transition: np.ndarray
    observation: np.ndarray
    log_likelihood: float = 0.0

    def predict_state(self):
        self.mean = self.transition @ self.mean
        self.covariance = self.transition @ self.covariance @ self.transition.T + 0.01 * np.eye(len(self.mean))

    def update_state(self, measurement):
        innovation = measurement - self.observation @ self.mean
        covariance = self.observation @ self.covariance @ self.observation.T + np.eye(len(measurement))
        factor = scipy.linalg.cho_factor(covariance)
        gain = scipy.linalg.cho_solve(factor, self.observation @ self.covariance).T
        self.mean += gain @ innovation
        self.covariance -= gain @ covariance @ gain.T
        distance = innovation @ scipy.linalg.cho_solve(factor, innovation)
        self.log_likelihood -= 0.5 * (distance + np.linalg.slogdet(covariance)[1])


def track_target(tracker, measurements):
    estimates = []
    for measurement in measurements:
        tracker.predict_state()
        if not np.isnan(measurement).any():
            tracker.update_state(measurement)
        estimates.append(tracker.mean.copy())
    return np.array(estimates)


def make_track_target_inputs(large):
    size = 300 if large else 4
    generator = np.random.default_rng(6)
    measurements = generator.normal(size=(6, size // 2))
    measurements[2, 0] = np.nan
    transition = 0.9 * np.eye(size) + 0.1 * np.eye(size, k=1)
    return KalmanFilter(np.zeros(size), np.eye(size), transition, np.eye(size)[::2]), measurements


class ParticleSystem:
    def __init__(self, positions):
        self.positions = positions
        self.velocities = np.zeros_like(positions)
        self.time = 0.0
        self.recent_energies = collections.deque(maxlen=4)

    @property
    def kinetic_energy(self):
        return 0.5 * np.sum(self.velocities**2)

    def compute_forces(self, pairs):
        separations = self.positions[pairs[:, 0]] - self.positions[pairs[:, 1]]
        distances = np.linalg.norm(separations, axis=1, keepdims=True)
        pair_forces = np.maximum(1 - distances, 0) * separations / distances
        forces = np.zeros_like(self.positions)
        np.add.at(forces, pairs[:, 0], pair_forces)
        np.add.at(forces, pairs[:, 1], -pair_forces)
        return forces


def advance_particles(system, time_step):
    pairs = scipy.spatial.KDTree(system.positions).query_pairs(1.2, output_type="ndarray")
    for _ in range(4):
        system.velocities += time_step * system.compute_forces(pairs)
        system.positions += time_step * system.velocities
        system.time += time_step
        system.recent_energies.append(system.kinetic_energy)
    return len(pairs)


def make_advance_particles_inputs(large):
    count = 30_000 if large else 20
    return ParticleSystem(np.random.default_rng(7).uniform(0, count**0.5, (count, 2))), 0.05


def solve_kepler_equation(mean_anomaly, eccentricity):
    if np.any(eccentricity >= 1):
        raise ValueError("eccentricity must be less than 1")
    anomaly = mean_anomaly.copy()
    iteration_count = 0
    while True:
        correction = (anomaly - eccentricity * np.sin(anomaly) - mean_anomaly) / (1 - eccentricity * np.cos(anomaly))
        anomaly -= correction
        iteration_count += 1
        if np.abs(correction).max() < 1e-9:
            break
    print(f"converged in {iteration_count} iterations")
    return np.cos(anomaly) - eccentricity, np.sqrt(1 - eccentricity**2) * np.sin(anomaly)


def make_solve_kepler_equation_inputs(large):
    generator = np.random.default_rng(8)
    count = 500_000 if large else 30
    return generator.uniform(0, 2 * np.pi, count), generator.uniform(0, 0.6, count)


def compute_bound_states(grid, potential, state_count):
    spacing = grid[1] - grid[0]
    diagonal = 1 / spacing**2 + potential(grid)
    off_diagonal = np.full(len(grid) - 1, -0.5 / spacing**2)
    energies, states = scipy.linalg.eigh_tridiagonal(
        diagonal, off_diagonal, select="i", select_range=(0, state_count - 1)
    )
    densities = states**2 / scipy.integrate.trapezoid(states**2, grid, axis=0)
    widths = np.sqrt(np.einsum("i,ij->j", grid**2, densities) * spacing)
    return [(level, energy, width) for level, (energy, width) in enumerate(zip(energies, widths, strict=True))]


def compute_anharmonic_potential(position):
    return 0.5 * position**2 + 0.1 * position**4


def make_compute_bound_states_inputs(large):
    return np.linspace(-6, 6, 10_000 if large else 50), compute_anharmonic_potential, 3
