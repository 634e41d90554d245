//! Finds containers that have gone silent.
//!
//! A connection that closes is no failure: a script may run many programs that use the client. One
//! that stays open without heartbeats belongs to a process that is paused. An attached process is
//! its instance, though, and its heartbeats renew a lease that outlives the connection.

use std::collections::{BTreeMap, BTreeSet};

use sateen_model::LaunchId;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// The time-out is counted in this many ticks, so that a master that was paused or starved does not
/// blame its containers for the silence.
pub const TICKS: u32 = 8;

/// The number of one of this master's connections. `None` stands for one of its predecessor's.
type Connection = Option<u64>;

/// The ticks since each connection's last heartbeat. Only the launches are stored.
#[derive(Default)]
pub struct Heartbeats(BTreeMap<(LaunchId, Connection), u32>);

impl Heartbeats {
    /// Records a heartbeat. Returns whether the connection is new to this master.
    pub fn hear(&mut self, who: &LaunchId, connection: u64) -> bool {
        self.0.remove(&(who.clone(), None));
        self.0.insert((who.clone(), Some(connection)), 0).is_none()
    }

    /// As [`Self::hear`], for a process whose earlier connections no longer matter.
    pub fn renew(&mut self, who: &LaunchId, connection: u64) -> bool {
        let all = (who.clone(), None)..=(who.clone(), Some(u64::MAX));
        self.0.extract_if(all, |(_, own), _| *own != Some(connection)).for_each(drop);
        self.hear(who, connection)
    }

    /// Forgets a closed connection. Returns whether it had sent a heartbeat. A lease is cut short,
    /// since a process that lives connects again at once.
    pub fn hang_up(&mut self, connection: u64, has_lease: impl Fn(&LaunchId) -> bool) -> bool {
        let closed = Vec::from_iter(self.0.extract_if(.., |(_, own), _| *own == Some(connection)));
        for ((who, _), ticks) in closed.iter().filter(|((who, _), _)| has_lease(who)) {
            self.0.insert((who.clone(), None), *ticks.max(&(TICKS - 1)));
        }
        !closed.is_empty()
    }

    /// Counts a tick. Returns the launches silent for the time-out, on every tick until they end.
    pub fn tick(&mut self, has_ended: impl Fn(&LaunchId) -> bool) -> Vec<LaunchId> {
        self.0.retain(|(who, _), _| !has_ended(who));
        self.0.values_mut().for_each(|ticks| *ticks = ticks.saturating_add(1));
        self.0
            .iter()
            .filter(|&(_, &ticks)| ticks > TICKS)
            .map(|((who, _), _)| who.clone())
            .collect()
    }
}

impl Serialize for Heartbeats {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        BTreeSet::from_iter(self.0.keys().map(|(who, _)| who)).serialize(to)
    }
}

impl<'a> Deserialize<'a> for Heartbeats {
    fn deserialize<D: Deserializer<'a>>(from: D) -> Result<Self, D::Error> {
        Ok(Self(Vec::deserialize(from)?.into_iter().map(|who| ((who, None), 0)).collect()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn silence_counts_on_open_connections_and_on_those_of_the_last_master() {
        let [paused, talking, gone] =
            [1, 2, 3].map(|launch| LaunchId { launch, ..LaunchId::default() });
        let mut first = Heartbeats::default();
        [&paused, &talking, &gone].iter().for_each(|who| assert!(first.hear(who, who.launch)));
        assert!(first.hang_up(3, |_| false));
        let second = serde_json::from_value(serde_json::to_value(&first).unwrap()).unwrap();
        for mut master in [first, second] {
            let mut tick = || {
                master.hear(&talking, 2);
                master.tick(|_| false)
            };
            assert!((0..TICKS).all(|_| tick().is_empty()));
            assert_eq!(tick(), std::slice::from_ref(&paused));
            assert_eq!(master.tick(|who| *who == paused), []);
        }
    }
}
