//! A trainer's pushes in flight, and the step that they belong to.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use parking_lot::{Condvar, Mutex, MutexGuard};
use sateen_model::{
    Amend, MAX_PUSHES_IN_FLIGHT, Mode, Moment, Parameter, ParameterId, Part, Precision, Progress,
    Purpose, PushId, Reply, Stamp, Trainer, Tuning,
};

use crate::waiting::until;
use crate::{Error, Gradient, Result};

/// The limit on a trainer's unacknowledged bytes. A larger push is sent alone.
const MAX_BYTES_IN_FLIGHT: usize = 64 << 20;

/// A trainer's push state. Each wait is for a push, a pull or a step's end, so it times out too.
pub(crate) struct Pushes {
    pub(crate) trainer: Trainer,
    /// True outside sync mode, where pushes are applied on arrival, so their order matters.
    ordered: bool,
    state: Mutex<State>,
    changed: Condvar,
    /// Held while an amendment's edits are sent, so that two amendments do not interleave.
    pub(crate) amending: Mutex<()>,
}

pub(crate) struct Push {
    pub(crate) parameter: Arc<Parameter>,
    pub(crate) transfer: Precision,
    pub(crate) purpose: Purpose,
    pub(crate) parts: Vec<Part>,
    pub(crate) stamp: Stamp,
    /// Whether the push can allocate memory on the servers.
    pub(crate) needs_room: bool,
    /// Whether the shards learn the current step from this push. They need it to evict rows.
    pub(crate) carries_step: bool,
}

#[derive(Default)]
struct State {
    step: u64,
    next: u64,
    /// The parameter and size of each unacknowledged push, by sequence number.
    in_flight: BTreeMap<u64, (ParameterId, usize)>,
    pushed: BTreeSet<ParameterId>,
    /// Whether this step has edits, which do not count as updates of their parameters.
    has_edited: bool,
    tunings: BTreeMap<ParameterId, Arc<Tuning>>,
    /// The number of the job's last optimizer switch, from the answer to the last step's end.
    switch: u64,
    /// How many pieces this trainer has asked for, and how many amendments.
    turns: u64,
    amendments: u64,
    /// The pulls in flight, by number.
    reads: BTreeSet<u64>,
    next_read: u64,
    /// Whether a request to the roster is in flight that can change the step.
    ending: bool,
    /// The wait for the last step's end was interrupted. The caller has neither seen that step end,
    /// nor pushed or asked for a piece since.
    unawaited: bool,
    /// Whether the trainer was scaled away, and has ended its last step.
    is_leaving: bool,
    /// Why a full server refused a push. It is kept until the caller has been told.
    refused: Option<Error>,
    /// The final error. Once it is set no step can end, as a push might count on some shards only.
    closed: Option<Error>,
}

impl State {
    fn is_pushing(&self, parameter: ParameterId) -> bool {
        self.in_flight.values().any(|(other, _)| *other == parameter)
    }

    fn settled(&self) -> u64 {
        self.in_flight.keys().next().copied().unwrap_or(self.next)
    }

    fn has_room(&self, bytes: usize) -> bool {
        let in_flight: usize = self.in_flight.values().map(|(_, bytes)| bytes).sum();
        self.next - self.settled() < MAX_PUSHES_IN_FLIGHT as u64
            && (in_flight == 0 || in_flight + bytes <= MAX_BYTES_IN_FLIGHT)
    }

    fn close(&mut self, error: Error) {
        // An `Invalid` would tell the caller that it can go on.
        let error =
            if let Error::Invalid(message) = error { Error::Failed(message) } else { error };
        self.closed.get_or_insert(error);
    }
}

impl Pushes {
    pub(crate) fn new(trainer: Trainer, mode: Mode, step: u64) -> Arc<Self> {
        let state = Mutex::new(State { step, ..State::default() });
        Arc::new(Self {
            trainer,
            ordered: mode != Mode::Sync,
            state,
            changed: Condvar::new(),
            amending: Mutex::new(()),
        })
    }

    pub(crate) fn step(&self) -> u64 {
        let mut state = self.state.lock();
        state.unawaited &= state.ending;
        state.step
    }

    pub(crate) fn is_leaving(&self) -> bool {
        self.state.lock().is_leaving
    }

    pub(crate) fn switch(&self) -> u64 {
        self.state.lock().switch
    }

    pub(crate) fn next_sequence(&self) -> u64 {
        self.state.lock().next
    }

    /// Forgets this step's pushes to `dropped`, so that a successor of its name counts no update.
    pub(crate) fn forget(&self, dropped: ParameterId) {
        self.state.lock().pushed.remove(&dropped);
    }

    pub(crate) fn tune(&self, parameters: impl Iterator<Item = ParameterId>, tuning: Tuning) {
        let (tunings, tuning) = (&mut self.state.lock().tunings, Arc::new(tuning));
        tunings.extend(parameters.map(|parameter| (parameter, tuning.clone())));
        tunings.retain(|_, tuning| !tuning.is_empty());
    }

    fn wait(&self, ready: impl Fn(&State) -> bool) -> Result<MutexGuard<'_, State>> {
        until(|limit| {
            let mut state = self.state.lock();
            self.changed.wait_while_for(&mut state, |state| !ready(state), limit);
            ready(&state).then_some(state)
        })
    }

    /// Waits until `ready` holds and no [`Ending`] is in flight. Fails once the state is closed.
    fn when(&self, ready: impl Fn(&State) -> bool) -> Result<MutexGuard<'_, State>> {
        let state = self.wait(|state| state.closed.is_some() || (!state.ending && ready(state)))?;
        state.closed.clone().map_or(Ok(state), Err)
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.state.lock());
        self.changed.notify_all();
    }

    /// Waits until the in-flight limits allow another push, and gives it a sequence number.
    pub(crate) fn begin(self: &Arc<Self>, gradient: &mut Gradient) -> Result<PushInFlight> {
        let Gradient { parameter: of, transfer, purpose, parts } = gradient;
        let parameter = of.id();
        let bytes = parts.iter().map(|part| size_of_val(&part.values[..])).sum();
        let mut state = self.when(|state| {
            state.has_room(bytes) && !(self.ordered && state.is_pushing(parameter))
        })?;
        let id = PushId { trainer: self.trainer, sequence: state.next };
        let stamp = Stamp { id, settled: state.settled(), step: state.step };
        state.next += 1;
        state.unawaited = false;
        state.in_flight.insert(id.sequence, (parameter, bytes));
        let purpose = match (&*purpose, state.tunings.get(&parameter)) {
            (Purpose::Gradient(_), Some(own)) if self.ordered => {
                Purpose::Gradient(Tuning::clone(own))
            }
            (purpose, _) => purpose.clone(),
        };
        let (parts, needs_room) = (std::mem::take(parts), of.is_table() || !self.ordered);
        let carries_step =
            self.ordered && purpose.edit().is_none() && of.storage().evict_after.is_some();
        let (parameter, transfer) = (of.clone(), *transfer);
        let push = Push { parameter, transfer, purpose, parts, stamp, needs_room, carries_step };
        Ok(PushInFlight { pushes: self.clone(), push, outcome: None })
    }

    /// Waits until a read of `parameter` would see this trainer's own applied pushes, and in sync
    /// mode no step that is half applied.
    pub(crate) fn begin_read(self: &Arc<Self>, parameter: ParameterId) -> Result<ReadGuard> {
        let mut state = self.wait(|state| match self.ordered {
            true => !state.is_pushing(parameter),
            false => !state.ending,
        })?;
        let number = state.next_read;
        state.next_read += 1;
        state.reads.insert(number);
        Ok(ReadGuard {
            pushes: self.clone(),
            number,
            step: if self.ordered { 0 } else { state.step },
        })
    }

    pub(crate) fn drain(&self) -> Result<()> {
        self.wait(|state| state.in_flight.is_empty())?.refused.take().map_or(Ok(()), Err)
    }

    /// Waits for the pushes in flight, has `send` tell the roster, and waits for the next step.
    pub(crate) fn end_step(self: &Arc<Self>, send: impl FnOnce(Ending, Progress)) -> Result<()> {
        if !std::mem::take(&mut self.state.lock().unawaited) {
            let mut state = self.begin_ending()?;
            let mut progress = Progress::at(state.step + 1);
            progress.pushed.extend(std::mem::take(&mut state.pushed));
            for &parameter in progress.pushed.iter().filter(|_| !self.ordered) {
                let tuning = state.tunings.get(&parameter);
                tuning.into_iter().for_each(|tuning| progress.tunings.insert(parameter, tuning));
            }
            state.has_edited = false;
            drop(state);
            send(self.ending(progress.ended), progress);
        }
        let ended = self.when(|_| true).map(drop);
        if ended == Err(Error::Interrupted) {
            self.state.lock().unawaited = true;
        }
        ended
    }

    /// Waits for the pushes in flight, and blocks new ones. Returns the number of this request for
    /// a piece, and whether there are staged pushes.
    pub(crate) fn begin_take(self: &Arc<Self>) -> Result<(Ending, u64, bool)> {
        let mut state = self.begin_ending()?;
        state.turns += 1;
        state.unawaited = false;
        let has_staged = !self.ordered && (state.has_edited || !state.pushed.is_empty());
        Ok((self.ending(state.step), state.turns, has_staged))
    }

    /// Waits for the pushes in flight, and blocks new ones. Returns this trainer's share of the
    /// amendment: its edits from the sequence number `first` on.
    pub(crate) fn begin_amendment(
        self: &Arc<Self>,
        first: u64,
        dropped: Option<Parameter>,
    ) -> Result<(Ending, Amend)> {
        let mut state = self.begin_ending()?;
        state.amendments += 1;
        let (trainer, turn, pushes) = (self.trainer, state.amendments, first..state.next);
        Ok((self.ending(state.step), Amend { trainer, turn, pushes, dropped }))
    }

    fn ending(self: &Arc<Self>, step: u64) -> Ending {
        Ending { pushes: self.clone(), step, switch: 0, outcome: None }
    }

    fn begin_ending(&self) -> Result<MutexGuard<'_, State>> {
        // A sync step must not overtake a prefetch, whose values would then depend on timing.
        let earlier_reads = if self.ordered { 0 } else { self.state.lock().next_read };
        let mut state = self.when(|state| {
            state.in_flight.is_empty() && state.reads.range(..earlier_reads).next().is_none()
        })?;
        state.refused.take().map_or(Ok(()), Err)?;
        state.ending = true;
        Ok(state)
    }

    /// Waits for the pushes in flight, and refuses all later ones.
    pub(crate) fn finish(&self) -> Result<()> {
        let finished = Error::Invalid("this trainer has called `finish`".into());
        match self.when(|state| state.in_flight.is_empty()) {
            Ok(mut state) => {
                state.refused.take().map_or(Ok(()), Err)?;
                state.closed = Some(finished);
            }
            Err(error) if error == finished => {}
            Err(error) => return Err(error),
        }
        self.changed.notify_all();
        Ok(())
    }
}

/// One pull in flight.
pub(crate) struct ReadGuard {
    pushes: Arc<Pushes>,
    number: u64,
    /// In sync mode, the step whose values the pull must get.
    pub(crate) step: u64,
}

impl Drop for ReadGuard {
    fn drop(&mut self) {
        self.pushes.change(|state| _ = state.reads.remove(&self.number));
    }
}

/// A roster request in flight: a step's end, an amendment or a request for a piece. It counts as
/// failed if it is dropped without an outcome.
pub(crate) struct Ending {
    pushes: Arc<Pushes>,
    /// The step that the trainer is in once the request succeeds.
    step: u64,
    switch: u64,
    /// Whether the trainer was dismissed.
    outcome: Option<Result<bool>>,
}

impl Ending {
    pub(crate) fn settle(mut self, reply: Result<Reply>) {
        if let Ok(Reply::Ended { switch, .. }) = reply {
            self.switch = switch;
        }
        self.outcome = Some(reply.map(|reply| matches!(reply, Reply::Dismissed(_))));
    }

    pub(crate) fn settle_take(mut self, reply: &Result<Reply>) {
        self.step = reply.as_ref().map_or(0, Reply::step).max(self.step);
        match reply {
            Err(Error::Invalid(_)) => self.outcome = Some(Ok(false)),
            _ => self.settle(reply.clone()),
        }
    }
}

impl Drop for Ending {
    fn drop(&mut self) {
        self.pushes.change(|state| {
            (state.ending, state.switch) = (false, state.switch.max(self.switch));
            match self.outcome.take().unwrap_or_else(|| Err(Error::closed())) {
                Ok(is_leaving) => (state.step, state.is_leaving) = (self.step, is_leaving),
                Err(error) => state.close(error),
            }
        });
    }
}

/// One push in flight. It counts as failed if it is dropped without an outcome.
pub(crate) struct PushInFlight {
    pushes: Arc<Pushes>,
    pub(crate) push: Push,
    outcome: Option<Result<()>>,
}

impl PushInFlight {
    pub(crate) fn settle(mut self, outcome: Result<()>) {
        self.outcome = Some(outcome);
    }
}

impl Drop for PushInFlight {
    fn drop(&mut self) {
        self.pushes.change(|state| {
            state.in_flight.remove(&self.push.stamp.id.sequence);
            match self.outcome.take().unwrap_or_else(|| Err(Error::closed())) {
                Ok(()) => match self.push.purpose.edit() {
                    None => _ = state.pushed.insert(self.push.parameter.id()),
                    Some(edit) => state.has_edited |= edit.moment != Moment::Amendment,
                },
                Err(full @ Error::Full(_)) => _ = state.refused.get_or_insert(full),
                Err(error) => state.close(error),
            }
        });
    }
}
