"""Data analyses that mix NumPy, SciPy and plain Python. `make_NAME_inputs` gives the arguments of `NAME`."""

import collections
import csv
import io
import itertools
import warnings

import numpy as np
import scipy.interpolate
import scipy.ndimage
import scipy.optimize
import scipy.signal
import scipy.spatial
import scipy.special
import scipy.stats


def find_spectral_peaks(samples, sample_rate):
    sections = scipy.signal.butter(4, [20, 200], "bandpass", fs=sample_rate, output="sos")
    filtered = scipy.signal.sosfiltfilt(sections, samples - samples.mean())
    power = np.abs(np.fft.rfft(filtered * np.hanning(len(filtered)))) ** 2
    decibels = 10 * np.log10(power / power.max() + 1e-6)
    peaks, _ = scipy.signal.find_peaks(decibels, height=-12)
    return np.fft.rfftfreq(len(samples), 1 / sample_rate)[peaks], decibels[peaks]


def make_find_spectral_peaks_inputs(large):
    times = np.arange(2**19 if large else 256) / 1000
    noise = np.random.default_rng(0).normal(0, 0.1, len(times))
    return np.sin(2 * np.pi * 50 * times) + 0.6 * np.sin(2 * np.pi * 120 * times) + noise, 1000.0


def measure_cells(image, report):
    smooth = scipy.ndimage.gaussian_filter((image - image.min()) / np.ptp(image), 1.5)
    mask = scipy.ndimage.binary_opening(smooth > smooth.mean() + 0.5 * smooth.std())
    labels, cell_count = scipy.ndimage.label(mask)
    areas = np.bincount(labels.ravel())[1:]
    edges = np.hypot(scipy.ndimage.sobel(smooth, 0), scipy.ndimage.sobel(smooth, 1))
    csv.writer(report).writerow([cell_count, areas.max(), f"{edges[mask].mean():.4f}"])
    return areas, np.where(mask, image, 0)


def make_measure_cells_inputs(large):
    return np.random.default_rng(1).gamma(2, size=(768, 768) if large else (24, 24)), io.StringIO()


def cluster_points(points, cluster_count, generator):
    centers = points[generator.choice(len(points), cluster_count, replace=False)]
    for _ in range(8):
        labels = scipy.spatial.distance.cdist(points, centers).argmin(axis=1)
        updated = np.array([points[labels == cluster].mean(axis=0) for cluster in range(cluster_count)])
        if np.allclose(updated, centers):
            break
        centers = updated
    return centers, collections.Counter(labels.tolist()).most_common()


def make_cluster_points_inputs(large):
    generator = np.random.default_rng(2)
    count = 100_000 if large else 45
    return generator.normal(size=(count, 2)) + 6 * generator.integers(0, 3, (count, 1)), 3, generator


class PrincipalComponents:
    def __init__(self, explained_fraction):
        self.explained_fraction = explained_fraction

    def fit_transform(self, data):
        self.mean = data.mean(axis=0)
        variances, vectors = np.linalg.eigh(np.cov(data - self.mean, rowvar=False))
        order = np.argsort(variances)[::-1]
        self.count = int(np.searchsorted(np.cumsum(variances[order]) / variances.sum(), self.explained_fraction)) + 1
        components = vectors[:, order[: self.count]]
        self.components = components * np.sign(components[0])
        return (data - self.mean) @ self.components


def compress_measurements(model, data):
    scores = model.fit_transform(np.asarray(data, dtype=float))
    return scores, np.linalg.norm(scores @ model.components.T + model.mean - data) / np.linalg.norm(data)


def make_compress_measurements_inputs(large):
    generator = np.random.default_rng(3)
    size = 40 if large else 6
    data = generator.normal(size=(50_000 if large else 30, size)) @ generator.normal(size=(size, size))
    return PrincipalComponents(0.9), data


def resample_sensor(times, readings, sample_count):
    is_valid = np.isfinite(readings)
    if not is_valid.all():
        warnings.warn(f"dropped {np.count_nonzero(~is_valid)} readings", stacklevel=1)
    times, first_indices = np.unique(times[is_valid], return_index=True)
    readings = readings[is_valid][first_indices]
    grid = np.linspace(times[0], times[-1], sample_count)
    spline = scipy.interpolate.CubicSpline(times, readings)
    values = spline(grid)
    trend = np.polyval(np.polyfit(grid, values, 1), grid)
    return values - trend, spline(grid, 1), np.abs(values - np.interp(grid, times, readings)).max()


def make_resample_sensor_inputs(large):
    count = 200_000 if large else 40
    times = np.random.default_rng(4).integers(0, count, count) * (10 / count)
    readings = np.sin(times) + 0.3 * times
    readings[::7] = np.nan
    return times, readings, count


def compute_decay(times, amplitude, lifetime, background):
    return amplitude * np.exp(-times / lifetime) + background


def compute_decay_jacobian(times, amplitude, lifetime, background):
    decay = np.exp(-times / lifetime)
    return np.column_stack([decay, amplitude * times / lifetime**2 * decay, np.ones_like(times)])


def fit_decay_curve(times, counts):
    errors = np.sqrt(np.maximum(counts, 1))
    guess = [counts.max(), times.mean(), counts.min()]
    try:
        best, covariance = scipy.optimize.curve_fit(
            compute_decay, times, counts, guess, errors, jac=compute_decay_jacobian
        )
    except RuntimeError:
        return None
    chi_squared = np.sum(((counts - compute_decay(times, *best)) / errors) ** 2)
    parameters = dict(zip(("amplitude", "lifetime", "background"), best, strict=True))
    return parameters, np.sqrt(np.diag(covariance)), scipy.stats.chi2.sf(chi_squared, len(times) - 3)


def make_fit_decay_curve_inputs(large):
    times = np.linspace(0, 10, 200_000 if large else 40)
    return times, np.random.default_rng(5).poisson(compute_decay(times, 500, 2, 20)).astype(float)


def compare_treatments(treated, control, generator):
    def resample_means(sample):
        return sample[generator.integers(0, len(sample), (200, len(sample)))].mean(axis=1)

    low, high = np.percentile(resample_means(treated) - resample_means(control), [2.5, 97.5])
    test = scipy.stats.ttest_ind(treated, control, equal_var=False)
    print(f"95% interval: [{low:.3f}, {high:.3f}]")
    return "significant" if low > 0 or high < 0 else "not significant", test.statistic, np.median(treated)


def make_compare_treatments_inputs(large):
    generator = np.random.default_rng(6)
    count = 20_000 if large else 25
    return generator.normal(0.5, 1, count), generator.normal(0, 1, count), generator


def summarize_events(stations, energies, totals):
    identifiers, inverse, counts = np.unique(stations, return_inverse=True, return_counts=True)
    magnitudes = 2 / 3 * np.log10(energies)
    means = np.bincount(inverse, weights=magnitudes) / counts
    for identifier, count in zip(identifiers, counts, strict=True):
        totals[f"station-{identifier}"] += int(count)
    anomalies = magnitudes - means[inverse]
    histogram, _ = np.histogram(anomalies, bins=10, range=(-2, 2))
    return histogram, np.flatnonzero(np.abs(scipy.stats.zscore(anomalies)) > 2)


def make_summarize_events_inputs(large):
    generator = np.random.default_rng(7)
    count = 1_000_000 if large else 60
    return generator.integers(100, 106, count), generator.lognormal(5, 2, count), collections.defaultdict(int)


class AdamOptimizer:
    def __init__(self, parameters):
        self.parameters = parameters
        self.first_moments = {name: np.zeros_like(value) for name, value in parameters.items()}
        self.second_moments = {name: np.zeros_like(value) for name, value in parameters.items()}
        self.step_count = 0

    def apply_gradients(self, **gradients):
        self.step_count += 1
        for name, gradient in gradients.items():
            self.first_moments[name] = 0.9 * self.first_moments[name] + 0.1 * gradient
            self.second_moments[name] = 0.999 * self.second_moments[name] + 0.001 * gradient**2
            mean = self.first_moments[name] / (1 - 0.9**self.step_count)
            variance = self.second_moments[name] / (1 - 0.999**self.step_count)
            self.parameters[name] -= 0.01 * mean / (np.sqrt(variance) + 1e-8)


def iterate_batches(features, labels, batch_size):
    while True:
        indices = np.random.permutation(len(features))[:batch_size]
        yield features[indices], labels[indices]


def train_classifier(optimizer, batches):
    weights = optimizer.parameters
    losses = []
    for features, labels in itertools.islice(batches, 3):
        hidden = np.tanh(features @ weights["hidden"])
        errors = scipy.special.softmax(hidden @ weights["output"], axis=1)
        losses.append(-np.log(errors[np.arange(len(labels)), labels]).mean().item())
        errors[np.arange(len(labels)), labels] -= 1
        hidden_errors = errors @ weights["output"].T * (1 - hidden**2)
        optimizer.apply_gradients(hidden=features.T @ hidden_errors, output=hidden.T @ errors)
    return losses


def make_train_classifier_inputs(large):
    generator = np.random.default_rng(8)
    count, width = (10_000, 128) if large else (32, 8)
    weights = {"hidden": generator.normal(0, 0.1, (width, width)), "output": generator.normal(0, 0.1, (width, 3))}
    batches = iterate_batches(generator.normal(size=(count, width)), generator.integers(0, 3, count), count // 2)
    return AdamOptimizer(weights), batches


def sample_posterior(observations, chain):
    def compute_log_density(location):
        return -2.5 * np.log1p((observations - location) ** 2 / 4).sum() + scipy.stats.norm.logpdf(location, 0, 10)

    current = compute_log_density(chain[-1])
    accepted_count = 0
    for step in scipy.stats.norm.rvs(scale=len(observations) ** -0.5, size=12):
        proposal = chain[-1] + step
        candidate = compute_log_density(proposal)
        if np.log(np.random.rand()) < candidate - current:
            current = candidate
            accepted_count += 1
            chain.append(proposal)
        else:
            chain.append(chain[-1])
    return np.mean(chain), accepted_count / 12


def make_sample_posterior_inputs(large):
    return np.random.default_rng(9).standard_t(4, 500_000 if large else 30) + 1, [1.0]
