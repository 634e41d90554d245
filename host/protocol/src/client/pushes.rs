//! A trainer's pushes and pulls in flight, and the step that they belong to.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use parking_lot::Mutex;
use sateen_model::{
    MAX_PUSHES_IN_FLIGHT, Mode, Moment, Parameter, ParameterId, Precision, Purpose, PushId,
    Refusal, Stamp, Trainer, Tuning,
};
use tokio::sync::Notify;

use super::offers::Offers;
use super::packing::Transfer;
use super::{Error, Result};
use crate::{Intent, Parts, until};

/// The limit on a trainer's unacknowledged bytes. A larger push is sent alone.
const MAX_BYTES_IN_FLIGHT: usize = 64 << 20;

/// Gradients or an edit, for one parameter.
pub struct Push {
    pub parameter: Arc<Parameter>,
    /// The precision of the values on the wire.
    pub transfer: Precision,
    pub purpose: Purpose,
    pub parts: Parts,
}

/// A trainer's state. Each wait is for a push, a pull or a step's end, so it times out too.
pub struct Pushes {
    pub trainer: Trainer,
    /// True outside sync mode, where pushes are applied on arrival, so their order matters.
    pub(super) ordered: bool,
    pub(super) state: Mutex<State>,
    pub(super) changed: Notify,
}

#[derive(Default)]
pub(super) struct State {
    pub(super) step: u64,
    pub(super) next: u64,
    /// The sequence numbers of the unacknowledged pushes, and their bytes.
    pub(super) in_flight: BTreeSet<u64>,
    bytes: usize,
    /// The number of calls that wait for those pushes, and hold later ones back.
    draining: usize,
    /// The parameters of those pushes, if they are ordered.
    pushing: BTreeSet<ParameterId>,
    pub(super) pushed: BTreeSet<ParameterId>,
    pub(super) offers: Offers,
    /// Whether this step has edits, which do not count as updates of their parameters.
    pub(super) has_edited: bool,
    pub(super) tunings: BTreeMap<ParameterId, Arc<Tuning>>,
    /// The number of the job's last optimizer switch, from the answer to the last step's end.
    pub(super) switch: u64,
    /// How many pieces this trainer has asked for, and how many amendments.
    pub(super) turns: u64,
    pub(super) amendments: u64,
    /// The pulls in flight, by number.
    pub(super) reads: BTreeSet<u64>,
    pub(super) next_read: u64,
    /// Whether a request to the roster is in flight that can change the step.
    pub(super) ending: bool,
    /// Whether the last step's end was withdrawn, because a push before it was refused.
    pub(super) was_withdrawn: bool,
    /// The wait for the last step's end was interrupted. The caller has neither seen that step end,
    /// nor pushed or asked for a piece since.
    pub(super) unawaited: bool,
    /// Whether the trainer was scaled away, and has ended its last step.
    pub(super) is_leaving: bool,
    /// Why a full server refused a push. It is kept until the caller has been told.
    pub(super) refused: Option<Error>,
    /// The final error. Once it is set no step can end, as a push might count on some shards only.
    closed: Option<Error>,
}

impl State {
    fn settled(&self) -> u64 {
        self.in_flight.first().copied().unwrap_or(self.next)
    }

    fn has_room(&self, bytes: usize) -> bool {
        self.draining == 0
            && self.next - self.settled() < MAX_PUSHES_IN_FLIGHT as u64
            && (self.bytes == 0 || self.bytes + bytes <= MAX_BYTES_IN_FLIGHT)
    }

    pub(super) fn close(&mut self, error: Error) {
        // An `Invalid` would tell the caller that it can go on.
        self.closed.get_or_insert(match error {
            Error::Refused(Refusal::Invalid(message)) => Refusal::Failed(message).into(),
            error => error,
        });
    }

    pub(super) fn tell_refusal(&mut self) -> Result<()> {
        self.refused.take().map_or(Ok(()), Err)
    }
}

impl Pushes {
    pub fn new(trainer: Trainer, mode: Mode, step: u64) -> Self {
        let state = Mutex::new(State { step, ..State::default() });
        Self { trainer, ordered: mode != Mode::Sync, state, changed: Notify::new() }
    }

    pub fn step(&self) -> u64 {
        let mut state = self.state.lock();
        state.unawaited &= state.ending;
        state.step
    }

    /// While this stays the same, no step and no push of this trainer has changed what a pull
    /// gives. It is `None` while a step is ending.
    pub fn moment(&self) -> Option<(u64, u64)> {
        let state = self.state.lock();
        (!state.ending).then_some((state.step, if self.ordered { state.next } else { 0 }))
    }

    pub fn is_leaving(&self) -> bool {
        self.state.lock().is_leaving
    }

    pub fn switch(&self) -> u64 {
        self.state.lock().switch
    }

    pub fn next_sequence(&self) -> u64 {
        self.state.lock().next
    }

    /// Forgets this step's pushes to `dropped`, so that a successor of its name counts no update.
    pub fn forget(&self, dropped: ParameterId) {
        self.state.lock().pushed.remove(&dropped);
    }

    pub fn tune(&self, parameters: impl Iterator<Item = ParameterId>, tuning: Tuning) {
        let (tunings, tuning) = (&mut self.state.lock().tunings, Arc::new(tuning));
        tunings.extend(parameters.map(|parameter| (parameter, tuning.clone())));
        tunings.retain(|_, tuning| !tuning.is_empty());
    }

    /// Offers the state to `act` after each change, but not while a step is ending, until it has
    /// an outcome. Fails once the state is closed.
    pub(super) async fn when<T>(
        &self,
        mut act: impl FnMut(&mut State) -> Option<Result<T>>,
    ) -> Result<T> {
        let probe = || match &mut *self.state.lock() {
            State { closed: Some(error), .. } => Some(Err(error.clone())),
            State { ending: true, .. } => None,
            state => act(state),
        };
        until(&self.changed, probe).await
    }

    pub(super) fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.state.lock());
        self.changed.notify_waiters();
    }

    /// Lets no push begin, or another thread's could keep a wait for those in flight from ending.
    pub(super) fn hold_back(&self) -> HeldBack<'_> {
        self.state.lock().draining += 1;
        HeldBack(self)
    }

    /// Waits until the limits allow another push, and takes its parts with a sequence number.
    /// With a mark, it is an offer.
    pub(super) async fn begin(
        self: &Arc<Self>,
        push: &mut Push,
        mark: Option<u64>,
    ) -> Result<PushInFlight> {
        let (id, bytes) = (push.parameter.id(), size_of_val(&push.parts.values[..]));
        let number = |state: &mut State| {
            if mark.is_some() && (self.ordered || !state.offers.has_room(id, state.step)) {
                return None;
            }
            if !state.has_room(bytes) || (self.ordered && !state.pushing.insert(id)) {
                return None;
            }
            let own = PushId { trainer: self.trainer, sequence: state.next };
            let stamp = Stamp { id: own, settled: state.settled(), step: state.step };
            state.in_flight.insert(own.sequence);
            (state.next, state.bytes) = (state.next + 1, state.bytes + bytes);
            match mark {
                Some(mark) => state.offers.add(id, own.sequence, mark),
                None => state.unawaited = false,
            }
            Some(Ok((stamp, state.tunings.get(&id).filter(|_| self.ordered).cloned())))
        };
        let (stamp, tuning) = self.when(number).await?;
        let purpose = match (&push.purpose, tuning) {
            (Purpose::Gradient(_), Some(own)) => Purpose::Gradient(Tuning::clone(&own)),
            (purpose, _) => purpose.clone(),
        };
        let (parameter, parts) = (push.parameter.clone(), std::mem::take(&mut push.parts));
        let evicts_by_age = parameter.storage().evict_after.is_some();
        Ok(PushInFlight {
            pushes: self.clone(),
            stamp,
            carries_step: self.ordered && purpose.edit().is_none() && evicts_by_age,
            push: Push { parameter, transfer: push.transfer, purpose, parts },
            outcome: Err(Error::Closed),
        })
    }

    /// Waits until a read of `parameter` would see this trainer's own applied pushes, and in sync
    /// mode no step that is half applied.
    pub(super) async fn begin_read(self: &Arc<Self>, parameter: ParameterId) -> ReadGuard {
        let probe = || {
            let state = &mut *self.state.lock();
            let must_wait =
                if self.ordered { state.pushing.contains(&parameter) } else { state.ending };
            (!must_wait).then(|| {
                let (number, step) = (state.next_read, if self.ordered { 0 } else { state.step });
                state.next_read += 1;
                state.reads.insert(number);
                ReadGuard { pushes: self.clone(), number, step }
            })
        };
        until(&self.changed, probe).await
    }

    /// Waits for the pushes in flight.
    pub async fn drain(&self) -> Result<()> {
        let _later = self.hold_back();
        let probe = || {
            let state = &mut *self.state.lock();
            state.in_flight.is_empty().then(|| state.tell_refusal())
        };
        until(&self.changed, probe).await
    }

    /// Waits for the pushes in flight, and refuses all later ones.
    pub async fn finish(&self) -> Result<()> {
        let _later = self.hold_back();
        let finished = Error::from(Refusal::Invalid("this trainer has called `finish`".into()));
        let close = |state: &mut State| {
            let is_drained = state.in_flight.is_empty();
            is_drained.then(|| state.tell_refusal().map(|()| state.closed = Some(finished.clone())))
        };
        let outcome = self.when(close).await;
        self.changed.notify_waiters();
        outcome.or_else(|error| if error == finished { Ok(()) } else { Err(error) })
    }
}

pub(super) struct HeldBack<'a>(&'a Pushes);

impl Drop for HeldBack<'_> {
    fn drop(&mut self) {
        self.0.change(|state| state.draining -= 1);
    }
}

/// One pull in flight.
pub struct ReadGuard {
    pushes: Arc<Pushes>,
    number: u64,
    /// In sync mode, the step whose values the pull must get.
    pub step: u64,
}

impl Drop for ReadGuard {
    fn drop(&mut self) {
        self.pushes.change(|state| _ = state.reads.remove(&self.number));
    }
}

/// One push in flight. It counts as failed if it is dropped without an outcome.
pub(super) struct PushInFlight {
    pushes: Arc<Pushes>,
    pub(super) push: Push,
    pub(super) stamp: Stamp,
    /// Whether the shards learn the current step from this push. They need it to evict rows.
    pub(super) carries_step: bool,
    outcome: Result<()>,
}

impl PushInFlight {
    pub(super) fn transfer(&self) -> Transfer<'_> {
        let Push { parameter, transfer, purpose, parts: Parts { keys, values } } = &self.push;
        let intent = Intent::Push(self.stamp, purpose.clone());
        Transfer { parameter, precision: *transfer, intent, keys, values, is_cancelled: None }
    }

    pub(super) fn settle(mut self, outcome: Result<()>) {
        self.outcome = outcome;
    }
}

impl Drop for PushInFlight {
    fn drop(&mut self) {
        let Push { parameter, purpose, parts, .. } = &self.push;
        self.pushes.change(|state| {
            state.in_flight.remove(&self.stamp.id.sequence);
            state.pushing.remove(&parameter.id());
            state.bytes -= size_of_val(&parts.values[..]);
            match (self.outcome.clone(), purpose.edit()) {
                (outcome, _) if state.offers.has(parameter.id(), self.stamp.id.sequence) => {
                    state.offers.settle(parameter.id(), outcome);
                }
                (Ok(()), None) => _ = state.pushed.insert(parameter.id()),
                (Ok(()), Some(edit)) => state.has_edited |= edit.moment != Moment::Amendment,
                (Err(full @ Error::Refused(Refusal::Full(_))), _) => {
                    state.refused.get_or_insert(full);
                }
                (Err(error), _) => state.close(error),
            }
        });
    }
}
