"""Black-Scholes prices of European options."""

import numpy as np
from scipy.special import erf

import gaia


def normal_cdf(x):
    return 0.5 * (1 + erf(x / 2**0.5))


@gaia.jit
def option_prices(spot, strike, years, rate, volatility):
    spread = volatility * np.sqrt(years)
    d1 = (np.log(spot / strike) + (rate + volatility**2 / 2) * years) / spread
    discounted = strike * np.exp(-rate * years)
    call = spot * normal_cdf(d1) - discounted * normal_cdf(d1 - spread)
    return call, call - spot + discounted


def make_inputs(large=False):
    uniform = np.random.default_rng(0).random((3, 1 << 23 if large else 100), np.float32)
    return 5 + 25 * uniform[0], 1 + 99 * uniform[1], 0.25 + 9.75 * uniform[2], 0.02, 0.3


program = option_prices

if __name__ == "__main__":
    print(option_prices(*make_inputs())[0][:5])
