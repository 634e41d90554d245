//! Clocks and inputs that the benchmarks share.

use std::f32::consts::TAU;
use std::time::{Duration, Instant};

use anyhow::Result;

pub(crate) const SEED: u64 = 7;
const WINDOWS: usize = 5;
const WINDOW: Duration = Duration::from_secs(1);

pub(crate) struct Spread {
    pub(crate) median: f64,
    pub(crate) least: f64,
    pub(crate) most: f64,
}

impl Spread {
    pub(crate) fn of(mut samples: Vec<f64>) -> Self {
        samples.sort_by(f64::total_cmp);
        Self {
            median: samples[samples.len() / 2],
            least: samples[0],
            most: samples[samples.len() - 1],
        }
    }
}

pub(crate) fn seconds(work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let start = Instant::now();
    work().map(|()| start.elapsed().as_secs_f64())
}

/// Steps a second, in one window.
pub(crate) fn window(mut step: impl FnMut() -> Result<()>) -> Result<f64> {
    let (start, mut steps) = (Instant::now(), 0);
    while start.elapsed() < WINDOW {
        step()?;
        steps += 1;
    }
    Ok(f64::from(steps) / start.elapsed().as_secs_f64())
}

/// Steps a second, over several windows after one to warm up.
pub(crate) fn rate(mut step: impl FnMut() -> Result<()>) -> Result<Spread> {
    window(&mut step)?;
    (0..WINDOWS).map(|_| window(&mut step)).collect::<Result<_>>().map(Spread::of)
}

/// Normally distributed, with a standard deviation of 0.1.
pub(crate) fn gradient(len: usize) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(SEED);
    (0..len)
        .map(|_| 0.1 * (-2.0 * (1.0 - random.f32()).ln()).sqrt() * (TAU * random.f32()).cos())
        .collect()
}
