//! Adds servers before they run out of memory.

#[cfg(test)]
mod tests;

use std::ops::Bound;
use std::time::Duration;

use sateen_sdk::{Event, Handler, Job, Params, Server, log};
use serde::{Deserialize, Serialize};

const SERVERS: &str = "servers";
/// A scaling aims at this part of the threshold, so that the next one is not due at once.
const COMFORT: f64 = 0.75;
/// Three pairs, which [`State::growth`] compares.
const LOOKS: usize = 6;

struct Autoscale {
    memory: f64,
    max: u32,
    cooldown: Duration,
    every: Duration,
}

#[derive(Default, Serialize, Deserialize)]
struct State {
    /// The latest ones since shards last moved, oldest first.
    looks: Vec<Look>,
    /// When the last cool-down began.
    scaled: Option<Duration>,
    /// Whether the log already says that no server can be added.
    warned: bool,
}

#[derive(Serialize, Deserialize)]
struct Look {
    time: Duration,
    /// Of each server's limit. As `f32`, those of the largest group fit a handler's state.
    shares: Vec<f32>,
}

impl State {
    fn cool_down(&mut self, from: Duration) {
        self.scaled = self.scaled.max(Some(from));
        self.looks.clear();
    }

    fn record(&mut self, time: Duration, servers: &[Server]) {
        self.looks.retain(|look| look.shares.len() == servers.len() && look.time < time);
        if self.looks.len() == LOOKS {
            self.looks.remove(0);
        }
        self.looks.push(Look { time, shares: servers.iter().map(|it| share(it) as f32).collect() });
    }

    /// The share of its limit that the server at `place` gains in a second.
    ///
    /// A forecast multiplies any error, and servers are never taken back. So only the lower look
    /// of each pair counts, since staged pushes come and go, and only the lower of the two rates,
    /// since a model that is loaded at once is no trend.
    fn growth(&self, place: usize) -> f64 {
        let ([first, second, third], _) = self.looks.as_chunks::<2>() else {
            return 0.0;
        };
        let floor = |[a, b]: &[Look; 2]| f64::from(a.shares[place].min(b.shares[place]));
        let rate = |from: &[Look; 2], to: &[Look; 2]| {
            (floor(to) - floor(from)) / (to[0].time - from[0].time).as_secs_f64()
        };
        rate(first, second).min(rate(second, third)).max(0.0)
    }
}

fn share(server: &Server) -> f64 {
    match server.memory_limit {
        0 => 0.0,
        limit => server.memory_used as f64 / limit as f64,
    }
}

/// A quote within one of the event's strings is escaped, so only the field itself can match.
fn ends_a_scaling_of_servers(kind: &str, json: &str) -> bool {
    matches!(kind, "scale-finished" | "scale-rolled-back") && json.contains(r#""group":"servers""#)
}

impl Autoscale {
    /// Returns the size to scale to. `size` and `most` are the group's.
    fn look(
        &self,
        state: &mut State,
        now: Duration,
        servers: &[Server],
        settled: bool,
        size: u32,
        most: u32,
    ) -> Option<u32> {
        if !settled {
            state.looks.clear();
            return None;
        }
        state.record(now, servers);
        if state.scaled.is_some_and(|since| now.saturating_sub(since) < self.cooldown) {
            return None;
        }

        let ahead = self.cooldown.as_secs_f64();
        let forecasts = servers.iter().enumerate().filter(|(_, server)| server.shards > 0);
        let (fullest, forecast) = forecasts
            .map(|(place, server)| (server, share(server) + state.growth(place) * ahead))
            .max_by(|(_, a), (_, b)| a.total_cmp(b))
            .filter(|&(_, forecast)| forecast >= self.memory)?;

        // Shards move whole, and a server without one is no help.
        let copies: u32 = servers.iter().map(|server| server.shards).sum();
        let fitting = (f64::from(fullest.shards) * self.memory * COMFORT / forecast) as u32;
        let needed = copies.div_ceil(fitting.max(1)).max(size + 1);
        let wanted = needed.min(self.max).min(most).min(copies);

        let outlook = format!(
            "{SERVERS}/{} uses {:.0}% of its memory, and is heading for {:.0}%",
            fullest.instance,
            share(fullest) * 100.0,
            forecast * 100.0
        );
        if wanted <= size {
            if !std::mem::replace(&mut state.warned, true) {
                log(&format!("{outlook}, but the servers cannot grow beyond {size}"));
            }
            return None;
        }
        log(&format!("{outlook}: scaling from {size} to {wanted}"));
        state.warned = false;
        state.cool_down(now);
        Some(wanted)
    }
}

impl Handler for Autoscale {
    type State = State;

    fn new(params: &mut Params) -> Self {
        let shares = (Bound::Excluded(0.0), Bound::Included(1.0));
        let memory =
            params.number("memory", 0.7, shares, "The share of a server's limit that adds servers");
        let max = params.integer("max", 8, 1..=u32::MAX.into(), "The most servers to ask for");
        let cooldown =
            params.duration("cooldown", "60s", "The pause after a scaling, and the look ahead");
        let every = params.duration("every", "2s", "The time between looks");
        if every.is_zero() {
            params.refuse("every", "must be above zero");
        }
        Self { memory, max: max as u32, cooldown, every }
    }

    fn handle(
        &self,
        event: &Event,
        time: Duration,
        job: &Job,
        state: &mut State,
    ) -> Result<(), String> {
        let has_servers = || job.groups().iter().any(|group| group == SERVERS);
        match event {
            Event::Started if has_servers() => job.check_again(self.every),
            Event::Started => log("the job has no servers to scale"),
            Event::Timer if has_servers() => {
                job.check_again(self.every);
                let Some(most) = job.most(SERVERS) else { return Ok(()) };
                let (servers, size) = (job.servers(), job.expected(SERVERS));
                let settled = job.servers_settled();
                if let Some(wanted) = self.look(state, job.now(), &servers, settled, size, most) {
                    job.scale(SERVERS, wanted);
                }
            }
            Event::Other { kind, json } if ends_a_scaling_of_servers(kind, json) => {
                state.cool_down(time);
            }
            _ => {}
        }
        Ok(())
    }
}

sateen_sdk::export_handler!(Autoscale);
