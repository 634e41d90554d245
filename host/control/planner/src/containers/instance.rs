//! The state of one instance of a group, through all its launches.

use std::sync::Arc;
use std::time::Duration;

use sateen_model::{Applicant, Backoff, Signal};
use sateen_status::{InstanceState, PendingStatus};
use serde::{Deserialize, Serialize};

use super::Time;

/// The pauses before restarts in a crash loop. The first restart has none.
const BACKOFF: Backoff = Backoff::from_millis(250, 30_000);
/// A failure after running this long is not part of a crash loop.
const STEADY: Duration = Duration::from_secs(60);

#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Instance {
    pub(super) phase: Phase,
    /// Since when the instance has been wanted but not ready.
    pub(super) requested: Option<Time>,
    /// The number of its latest launch, and of the latest that got ready. 0 for none.
    pub(super) launch: u64,
    pub(super) ready_launch: u64,
    pub(super) restarts: u32,
    /// Whether its node refused its latest launch, so that the next does not count as a restart.
    pub(super) was_refused: bool,
    /// The failures that count against `max_restarts`.
    pub(super) failures: u32,
    /// The failures in the current crash loop.
    streak: u32,
    /// Set while the roster is being told of this trainer's exit, to whether the trainer leaves.
    pub(super) settling: Option<bool>,
    /// Whether this trainer was scaled away, and the roster is told that it has left.
    pub(super) has_left: bool,
    pub(super) last: Option<Ended>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Phase {
    /// Waits for its group to start, or until this time after a failure.
    Waiting(Time),
    Unplaced(Search),
    Alive(LiveLaunch),
    Done(InstanceState),
}

impl Default for Phase {
    fn default() -> Self {
        Self::Waiting(Time::ZERO)
    }
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Search {
    pub(super) since: Time,
    /// The search is retried at this time, or when `Nodes::releases` differs from `releases`.
    #[serde(skip)]
    pub(super) retry: Option<Time>,
    #[serde(skip)]
    pub(super) releases: Option<u64>,
    pub(super) faults: u32,
    #[serde(skip)]
    pub(super) why: Option<Arc<PendingStatus>>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct LiveLaunch {
    pub(super) node: usize,
    pub(super) since: Time,
    /// The process id, or `None` until the container runs.
    pub(super) pid: Option<u32>,
    /// The cluster's reason why the container does not run yet. A new master is told again.
    #[serde(skip)]
    pub(super) held: Option<String>,
    /// Whether no node had room, so that the cluster chooses one when it can.
    #[serde(default)]
    pub(super) is_queued: bool,
    /// For a server that the cluster is evicting: when to next try handing over its shards.
    #[serde(skip)]
    pub(super) evicted: Option<Time>,
    pub(super) reached: Option<sateen_spec::Readiness>,
    pub(super) listens: bool,
    pub(super) gave_up: Option<String>,
    pub(super) silent: bool,
    /// A server's address, once it has announced itself.
    pub(super) address: Option<String>,
    /// Whether this server is to be restarted, once it has handed over its shards.
    pub(super) leaves: bool,
    /// Whether this server is being killed because others have taken over its shards.
    pub(super) superseded: bool,
    /// Whether the container is being killed because the job goes back to a checkpoint.
    pub(super) rewinds: bool,
    /// Whether the container is being killed because its group's ranks restart together.
    #[serde(default)]
    pub(super) regroups: bool,
    /// The process, if it has attached itself.
    #[serde(default)]
    pub(super) applicant: Option<Applicant>,
    /// Whether this trainer has been asked to leave. A new master asks again.
    #[serde(skip)]
    pub(super) dismissed: bool,
    /// When the container was first told to stop.
    pub(super) stopping: Option<Time>,
    /// The last signal sent. A new master resends it, in case its predecessor never did.
    #[serde(skip)]
    pub(super) signalled: Option<Signal>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Ended {
    pub(super) node: usize,
    pub(super) pid: Option<u32>,
    pub(super) how: String,
}

impl Instance {
    pub(super) fn life(&self) -> Option<&LiveLaunch> {
        if let Phase::Alive(life) = &self.phase { Some(life) } else { None }
    }

    pub(super) fn life_mut(&mut self) -> Option<&mut LiveLaunch> {
        if let Phase::Alive(life) = &mut self.phase { Some(life) } else { None }
    }

    pub(super) fn is_done(&self) -> bool {
        matches!(self.phase, Phase::Done(_))
    }

    pub(super) fn is_ready(&self) -> bool {
        self.life().is_some() && self.ready_launch == self.launch
    }

    pub(super) fn state(&self) -> InstanceState {
        match &self.phase {
            Phase::Done(state) => *state,
            Phase::Alive(LiveLaunch { pid: Some(_), .. }) => InstanceState::Running,
            _ => InstanceState::Pending,
        }
    }

    pub(super) fn finish(&mut self, state: InstanceState) {
        (self.phase, self.requested) = (Phase::Done(state), None);
    }

    /// Stops the instance for good, unless it has finished.
    pub(super) fn retire(&mut self, now: Time) {
        match &mut self.phase {
            Phase::Alive(life) => life.stop(now),
            Phase::Done(_) => {}
            _ => self.finish(InstanceState::Stopped),
        }
    }

    /// Relaunches the instance as soon as it has stopped, and resets its failure counts.
    pub(super) fn restart(&mut self, now: Time) {
        (self.failures, self.streak) = (0, 0);
        match &mut self.phase {
            Phase::Alive(life) => life.stop(now),
            Phase::Unplaced(_) => {}
            _ => self.phase = Phase::Waiting(now),
        }
    }

    /// Kills the instance. If it is `wanted`, it is then relaunched, even if it had finished.
    pub(super) fn rewind(&mut self, wanted: bool, now: Time) {
        (self.settling, self.requested) = (None, None);
        match self.life_mut() {
            Some(life) => {
                life.rewinds = true;
                life.stop(now);
            }
            None if wanted => self.phase = Phase::Waiting(now),
            None => self.retire(now),
        }
    }

    pub(super) fn restart_after_failure(&mut self, launched: Time, now: Time) {
        if now - launched >= STEADY {
            self.streak = 0;
        }
        let pause = self.streak.checked_sub(1).map(|earlier| BACKOFF.after(earlier));
        self.phase = Phase::Waiting(now + pause.unwrap_or_default());
        (self.failures, self.streak) = (self.failures + 1, self.streak + 1);
    }

    pub(super) fn deadline(&self, grace: Duration) -> Option<Time> {
        match &self.phase {
            Phase::Waiting(until) => Some(*until),
            Phase::Unplaced(search) => search.retry,
            Phase::Alive(life) => life.next_signal(grace).map(|(_, due)| due).or(life.evicted),
            Phase::Done(_) => None,
        }
    }
}

impl LiveLaunch {
    pub(super) fn new(node: usize, since: Time) -> Self {
        Self { node, since, ..Self::default() }
    }

    pub(super) fn stop(&mut self, now: Time) {
        self.stopping.get_or_insert(now);
    }

    /// The container is about to exit by itself, so it gets a listener's time before any signal.
    pub(super) fn give_up(&mut self, reason: String, now: Time) {
        (self.gave_up, self.listens) = (Some(reason), true);
        self.stop(now);
    }

    fn next_signal(&self, grace: Duration) -> Option<(Signal, Time)> {
        let is_called_off = self.held.is_some() && self.stopping.is_some();
        if self.pid.is_none() && !is_called_off {
            return None;
        }
        if self.pid.is_none() || self.silent || self.superseded || self.rewinds || self.regroups {
            return (self.signalled != Some(Signal::Kill)).then_some((Signal::Kill, Time::ZERO));
        }
        let since = self.stopping?;
        match self.signalled {
            None if self.listens || self.dismissed => Some((Signal::Terminate, since + grace / 2)),
            None => Some((Signal::Terminate, since)),
            Some(Signal::Terminate) => Some((Signal::Kill, since + grace)),
            Some(Signal::Kill) => None,
        }
    }

    /// The signal that is due, which then counts as sent.
    pub(super) fn signal(&mut self, grace: Duration, force: bool, now: Time) -> Option<Signal> {
        let (signal, due) = self.next_signal(grace)?;
        self.signalled = Some(if force { Signal::Kill } else { (now >= due).then_some(signal)? });
        self.signalled
    }
}
