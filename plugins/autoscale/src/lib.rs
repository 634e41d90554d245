//! Adds servers before they run out of memory or while trainers wait for them, and removes those
//! that are not needed.

mod looks;
#[cfg(test)]
mod tests;

use std::ops::Bound;
use std::time::Duration;

use sateen_sdk::{Event, Handler, Job, Params, Server, Trainer, log};
use serde::{Deserialize, Serialize};

use looks::{Looks, share};

const SERVERS: &str = "servers";
/// A scaling aims at this part of a threshold, so that the next one is not due at once.
const COMFORT: f64 = 0.75;
/// Below this load, a server is not what trainers wait for.
const BUSY: f64 = 0.5;
/// More servers have helped if training is this many times as fast.
const GAIN: f64 = 1.1;
/// The memory that is left after a removal must last for this many cool-downs.
const LASTING: f64 = 10.0;
/// The calm before a removal doubles at most this often.
const MOST_REGRETS: u32 = 6;

struct Autoscale {
    memory: f64,
    waiting: f64,
    min: u32,
    max: u32,
    cooldown: Duration,
    every: Duration,
}

#[derive(Default, Serialize, Deserialize)]
struct State {
    looks: Looks,
    /// When the last cool-down began.
    scaled: Option<Duration>,
    /// Whether the log already says why no server is added.
    warned: bool,
    /// The size that the user has chosen last, and the sizes before and after this handler's last request.
    chosen: u32,
    own: [u32; 2],
    /// The trainers' steps a second before servers were last added for them, while they still wait.
    speed_before: Option<f64>,
    /// Since when one server fewer would have done.
    calm_since: Option<Duration>,
    /// Whether its last request was a removal, and how often servers had to be added after a removal.
    has_removed: bool,
    regrets: u32,
}

/// One look at the job.
struct Sight {
    now: Duration,
    servers: Vec<Server>,
    trainers: Vec<Trainer>,
    is_settled: bool,
    /// The group's size, and its bound.
    size: u32,
    most: u32,
}

impl Sight {
    /// The share of their time that trainers wait for the servers.
    fn waiting(&self) -> f64 {
        let sum: f64 = self.trainers.iter().map(|it| it.pulls + it.pushes).sum();
        sum / self.trainers.len().max(1) as f64
    }

    fn load(&self) -> f64 {
        self.servers.iter().map(|it| it.load).fold(0.0, f64::max)
    }

    fn speed(&self) -> f64 {
        self.trainers.iter().map(|it| it.speed).sum()
    }

    /// Shards move whole, and a server without one is no help.
    fn copies(&self) -> u32 {
        self.servers.iter().map(|server| server.shards).sum()
    }

    /// The server that will be fullest in `seconds`, and the share of its limit that it will use.
    fn forecast(&self, looks: &Looks, seconds: f64) -> Option<(&Server, f64)> {
        let holders = self.servers.iter().enumerate().filter(|(_, server)| server.shards > 0);
        let forecasts = holders.map(|(place, it)| (it, share(it) + looks.growth(place) * seconds));
        forecasts.max_by(|(_, a), (_, b)| a.total_cmp(b))
    }
}

impl State {
    fn cool_down(&mut self, from: Duration) {
        (self.scaled, self.looks) = (self.scaled.max(Some(from)), Looks::default());
    }

    fn warn(&mut self, why: &str) {
        if !std::mem::replace(&mut self.warned, true) {
            log(why);
        }
    }
}

/// A quote within one of the event's strings is escaped, so only the field itself can match.
fn ends_a_scaling_of_servers(kind: &str, json: &str) -> bool {
    matches!(kind, "scale-finished" | "scale-rolled-back") && json.contains(r#""group":"servers""#)
}

impl Autoscale {
    /// Returns the size to scale to.
    fn look(&self, state: &mut State, sight: &Sight) -> Option<u32> {
        let Sight { now, size, most, .. } = *sight;
        if !sight.is_settled {
            (state.looks, state.calm_since) = Default::default();
            return None;
        }
        if !state.own.contains(&size) {
            (state.chosen, state.own, state.speed_before) = (size, [size; 2], None);
        }
        // From now on, going back to the size before would be the user's choice.
        state.own = if size == state.own[1] { [size; 2] } else { state.own };
        let is_strained = sight.waiting() >= self.waiting && sight.load() >= BUSY;
        state.looks.record(now, &sight.servers, is_strained.then(|| sight.speed()));
        state.calm_since = self.has_spare(state, sight).then(|| state.calm_since.unwrap_or(now));
        if state.scaled.is_some_and(|since| now.saturating_sub(since) < self.cooldown) {
            return None;
        }
        // A request that was refused or rolled back says nothing of what more servers would do.
        let has_failed = state.own[1] != size;
        state.speed_before.take_if(|_| has_failed || sight.waiting() < self.waiting * COMFORT);

        let more = self.for_memory(state, sight).or_else(|| self.for_speed(state, sight));
        let (wanted, why) = match more {
            Some((needed, why)) => match needed.min(self.max).min(most).min(sight.copies()) {
                wanted if wanted > size => (wanted, why),
                _ => {
                    state.warn(&format!("{why}, but the servers cannot grow beyond {size}"));
                    return None;
                }
            },
            None => self.fewer(state, sight)?,
        };
        log(&format!("{why}: scaling from {size} to {wanted}"));
        if wanted > size && state.has_removed {
            state.regrets = (state.regrets + 1).min(MOST_REGRETS);
        }
        state.speed_before = state.looks.strained_speed();
        (state.own, state.has_removed) = ([size, wanted], wanted < size);
        (state.warned, state.calm_since) = (false, None);
        state.cool_down(now);
        Some(wanted)
    }

    fn for_memory(&self, state: &State, sight: &Sight) -> Option<(u32, String)> {
        let (fullest, forecast) = sight.forecast(&state.looks, self.cooldown.as_secs_f64())?;
        let fitting = (f64::from(fullest.shards) * self.memory * COMFORT / forecast) as u32;
        let why = format!(
            "{SERVERS}/{} uses {:.0}% of its memory, and is heading for {:.0}%",
            fullest.instance,
            share(fullest) * 100.0,
            forecast * 100.0
        );
        let needed = sight.copies().div_ceil(fitting.max(1)).max(sight.size + 1);
        (forecast >= self.memory).then_some((needed, why))
    }

    fn for_speed(&self, state: &mut State, sight: &Sight) -> Option<(u32, String)> {
        let speed = state.looks.strained_speed()?;
        let why =
            format!("trainers wait for the servers {:.0}% of their time", sight.waiting() * 100.0);
        if state.speed_before.is_some_and(|before| speed < before * GAIN) {
            // The verdict stands, or noise would overturn it sooner or later.
            state.speed_before = Some(f64::INFINITY);
            state.warn(&format!("{why}, but the last servers that were added have not helped"));
            return None;
        }
        Some((sight.size + sight.size.div_ceil(2), why))
    }

    /// Whether one server fewer would be well within both thresholds.
    fn has_spare(&self, state: &State, sight: &Sight) -> bool {
        let fewer = sight.size.saturating_sub(1).max(1);
        let fits = |(fullest, forecast): (&Server, f64)| {
            let shards = f64::from(sight.copies().div_ceil(fewer));
            forecast * shards / f64::from(fullest.shards) < self.memory * COMFORT
        };
        // Before the trainers begin, all servers are idle.
        !sight.trainers.is_empty()
            && sight.load() * f64::from(sight.size) / f64::from(fewer) < BUSY * COMFORT
            && sight.forecast(&state.looks, LASTING * self.cooldown.as_secs_f64()).is_some_and(fits)
    }

    fn fewer(&self, state: &State, sight: &Sight) -> Option<(u32, String)> {
        let least = if self.min > 0 { self.min } else { state.chosen };
        let calm = sight.now.saturating_sub(state.calm_since?);
        let is_due = sight.size > least && calm >= self.cooldown.saturating_mul(1 << state.regrets);
        let why = || {
            format!("the servers have a load of {:.0}%, and room to spare", sight.load() * 100.0)
        };
        is_due.then(|| (sight.size - 1, why()))
    }
}

impl Handler for Autoscale {
    type State = State;

    fn new(params: &mut Params) -> Self {
        let shares = (Bound::Excluded(0.0), Bound::Included(1.0));
        let memory =
            params.number("memory", 0.7, shares, "The share of a server's limit that adds servers");
        let waiting = params.number(
            "waiting",
            0.5,
            shares,
            "The share of their time that trainers wait for busy servers before some are added",
        );
        let min = params.integer(
            "min",
            0,
            0..=u32::MAX.into(),
            "The fewest servers; 0 for as many as you last chose",
        );
        let max = params.integer("max", 8, 1..=u32::MAX.into(), "The most servers to ask for");
        let cooldown =
            params.duration("cooldown", "60s", "The pause after a scaling, and the look ahead");
        let every = params.duration("every", "2s", "The time between looks");
        if min > max {
            params.refuse("min", "must be at most `max`");
        }
        if every.is_zero() {
            params.refuse("every", "must be above zero");
        }
        Self { memory, waiting, min: min as u32, max: max as u32, cooldown, every }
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
                let sight = Sight {
                    now: job.now(),
                    servers: job.servers(),
                    trainers: job.trainers(),
                    is_settled: job.servers_settled(),
                    size: job.expected(SERVERS),
                    most,
                };
                if let Some(wanted) = self.look(state, &sight) {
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
