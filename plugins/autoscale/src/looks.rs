//! What the latest looks at a job have shown.

use std::time::Duration;

use sateen_sdk::Server;
use serde::{Deserialize, Serialize};

/// Three pairs, which [`Looks::growth`] compares.
const LOOKS: usize = 6;

/// The looks since shards last moved, oldest first.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Looks(Vec<Look>);

#[derive(Serialize, Deserialize)]
struct Look {
    time: Duration,
    /// Of each server's limit. As `f32`, those of the largest group fit a handler's state.
    shares: Vec<f32>,
    /// The trainers' steps a second, if they were waiting for busy servers.
    strained: Option<f64>,
}

impl Looks {
    pub(crate) fn record(&mut self, time: Duration, servers: &[Server], strained: Option<f64>) {
        self.0.retain(|look| look.shares.len() == servers.len() && look.time < time);
        if self.0.len() == LOOKS {
            self.0.remove(0);
        }
        let shares = servers.iter().map(|it| share(it) as f32).collect();
        self.0.push(Look { time, shares, strained });
    }

    /// The mean speed of training, if the trainers were waiting for busy servers in all looks.
    pub(crate) fn strained_speed(&self) -> Option<f64> {
        let sum: f64 = self.0.iter().map(|look| look.strained).sum::<Option<_>>()?;
        (self.0.len() == LOOKS).then_some(sum / LOOKS as f64)
    }

    /// The share of its limit that the server at `place` gains in a second.
    ///
    /// A forecast multiplies any error. So only the lower look
    /// of each pair counts, since staged pushes come and go, and only the lower of the two rates,
    /// since a model that is loaded at once is no trend.
    pub(crate) fn growth(&self, place: usize) -> f64 {
        let ([first, second, third], _) = self.0.as_chunks::<2>() else {
            return 0.0;
        };
        let floor = |[a, b]: &[Look; 2]| f64::from(a.shares[place].min(b.shares[place]));
        let rate = |from: &[Look; 2], to: &[Look; 2]| {
            (floor(to) - floor(from)) / (to[0].time - from[0].time).as_secs_f64()
        };
        rate(first, second).min(rate(second, third)).max(0.0)
    }
}

pub(crate) fn share(server: &Server) -> f64 {
    match server.memory_limit {
        0 => 0.0,
        limit => server.memory_used as f64 / limit as f64,
    }
}
