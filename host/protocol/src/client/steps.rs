//! The requests that can change a trainer's step: its end, an amendment, and one for a piece.
//! While one is in flight, no push begins.

use std::sync::Arc;

use sateen_model::{Amend, Parameter, Progress, Refusal, Reply, Request, Trainer};
use tokio::sync::oneshot;

use super::outbox::{Errand, Outbox};
use super::pushes::{PushInFlight, Pushes, State};
use super::{Error, Result};

/// Such a request in flight. It counts as failed if it is dropped without an outcome.
pub(super) struct Ending {
    pushes: Arc<Pushes>,
    kind: Kind,
    /// The roster's reply, or `None` if the request was withdrawn.
    outcome: Option<Result<Reply>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Step,
    Take,
    Amendment,
}

impl Pushes {
    /// Ends the step once its pushes are acknowledged, and waits for the next.
    pub(super) async fn end_step(self: &Arc<Self>, outbox: &Outbox) -> Result<()> {
        /// Notes an interrupted wait.
        struct Awaiting<'a>(&'a Pushes);
        impl Drop for Awaiting<'_> {
            fn drop(&mut self) {
                self.0.state.lock().unawaited = true;
            }
        }
        loop {
            if !std::mem::take(&mut self.state.lock().unawaited) {
                self.send_end(outbox).await?;
            }
            let awaiting = Awaiting(self);
            let ended = self.when(|state| match std::mem::take(&mut state.was_withdrawn) {
                true => Some(state.tell_refusal().map(|()| false)),
                false => Some(Ok(true)),
            });
            let ended = ended.await;
            std::mem::forget(awaiting);
            // Another call has reported the refusal, so this one ends the step anew.
            if ended? {
                return Ok(());
            }
        }
    }

    async fn send_end(self: &Arc<Self>, outbox: &Outbox) -> Result<()> {
        let (reads, _later) = (self.reads_so_far(), self.hold_back());
        let begin = |state: &mut State| {
            state.reads.range(..reads).next().is_none().then_some(())?;
            if state.in_flight.is_empty() {
                let told = state.tell_refusal();
                let end = |()| Some((self.ending(state, Kind::Step), self.progress(state, &[])));
                return Some(told.map(end));
            }
            state.refused.is_none().then_some(())?;
            let in_flight = state.in_flight.len();
            let end = |last: &[_]| (self.ending(state, Kind::Step), self.progress(state, last));
            outbox.follow_pushes(in_flight, end).then_some(Ok(None))
        };
        if let Some((ending, progress)) = self.when(begin).await? {
            let end = Request::End(self.trainer, progress);
            outbox.add_errand(Errand::End(ending, end, oneshot::channel().0));
        }
        Ok(())
    }

    /// How far the trainer has come with this step, once the `last` pushes are acknowledged.
    fn progress(&self, state: &State, last: &[PushInFlight]) -> Progress {
        let is_offer =
            |it: &PushInFlight| state.offers.has(it.push.parameter.id(), it.stamp.id.sequence);
        let gradients = last.iter().filter(|it| it.push.purpose.edit().is_none() && !is_offer(it));
        let mut progress =
            Progress { withdrawn: state.offers.sequences(), ..Progress::at(state.step + 1) };
        progress.pushed.extend(&state.pushed);
        progress.pushed.extend(gradients.map(|it| it.push.parameter.id()));
        progress.pushed.sort_unstable();
        progress.pushed.dedup();
        for &parameter in progress.pushed.iter().filter(|_| !self.ordered) {
            let tuning = state.tunings.get(&parameter);
            tuning.into_iter().for_each(|tuning| progress.tunings.insert(parameter, tuning));
        }
        progress
    }

    /// Returns the number of this request for a piece, and whether there are staged pushes.
    pub(super) async fn begin_take(self: &Arc<Self>) -> Result<(Ending, u64, bool)> {
        self.when_drained(|state| {
            (state.turns, state.unawaited) = (state.turns + 1, false);
            let has_staged = !self.ordered && (state.has_edited || !state.pushed.is_empty());
            (self.ending(state, Kind::Take), state.turns, has_staged)
        })
        .await
    }

    /// Returns this trainer's share of the amendment: its edits from the sequence number `first` on.
    pub(super) async fn begin_amendment(
        self: &Arc<Self>,
        first: u64,
        dropped: Option<Parameter>,
    ) -> Result<(Ending, Amend)> {
        self.when_drained(|state| {
            state.amendments += 1;
            let (trainer, turn, pushes) = (self.trainer, state.amendments, first..state.next);
            let share = Amend { trainer, turn, pushes, dropped: dropped.clone() };
            (self.ending(state, Kind::Amendment), share)
        })
        .await
    }

    /// A sync step must not overtake a prefetch, whose values would then depend on timing.
    fn reads_so_far(&self) -> u64 {
        if self.ordered { 0 } else { self.state.lock().next_read }
    }

    async fn when_drained<T>(&self, begin: impl Fn(&mut State) -> T) -> Result<T> {
        let (reads, _later) = (self.reads_so_far(), self.hold_back());
        self.when(|state| {
            let is_drained =
                state.in_flight.is_empty() && state.reads.range(..reads).next().is_none();
            is_drained.then(|| state.tell_refusal().map(|()| begin(state)))
        })
        .await
    }

    fn ending(self: &Arc<Self>, state: &mut State, kind: Kind) -> Ending {
        state.ending = true;
        state.was_withdrawn &= kind != Kind::Step;
        Ending { pushes: self.clone(), kind, outcome: Some(Err(Error::Closed)) }
    }
}

impl Ending {
    pub(super) fn trainer(&self) -> Trainer {
        self.pushes.trainer
    }

    pub(super) fn settle(mut self, reply: Result<Reply>) {
        self.outcome = Some(reply);
    }

    /// Leaves the step open, since the roster has not heard of its end.
    pub(super) fn withdraw(mut self) {
        self.outcome = None;
    }
}

impl Drop for Ending {
    fn drop(&mut self) {
        self.pushes.change(|state| {
            state.ending = false;
            let reply = match self.outcome.take() {
                None => return state.was_withdrawn = true,
                Some(Err(Error::Refused(Refusal::Invalid(_)))) if self.kind == Kind::Take => return,
                Some(Err(error)) => return state.close(error),
                Some(Ok(reply)) => reply,
            };
            let before = state.step;
            match self.kind {
                Kind::Step => {
                    (state.step, state.has_edited) = (state.step + 1, false);
                    state.pushed.clear();
                }
                Kind::Take => state.step = state.step.max(reply.step()),
                Kind::Amendment => {}
            }
            if state.step != before {
                state.offers.expire(state.step);
            }
            if let Reply::Ended { switch, .. } = reply {
                state.switch = state.switch.max(switch);
            }
            state.is_leaving = matches!(reply, Reply::Dismissed(_));
        });
    }
}
