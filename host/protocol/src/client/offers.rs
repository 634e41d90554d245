//! Gradients that a sync trainer sends before it knows that they are final, such as while a
//! backward pass still runs. One counts only if it is confirmed before its step ends.

use std::collections::BTreeMap;

use sateen_model::{MAX_PARAMETERS, ParameterId};

use super::Result;
use super::pushes::Pushes;

/// The steps without offers after one in which an offer was in vain. A program that clips its
/// gradients, or adds up several, would otherwise send everything twice.
const REST_STEPS: u64 = 1000;

/// The offers of the open step that are not confirmed.
#[derive(Default)]
pub(super) struct Offers {
    open: BTreeMap<ParameterId, Offer>,
    rests_until: u64,
}

struct Offer {
    sequence: u64,
    /// The caller's checksum of the gradient.
    mark: u64,
    /// What the servers have said, once they have.
    outcome: Option<Result<()>>,
}

impl Offers {
    /// A parameter has one at a time, so they take at most as much memory as the step's own pushes.
    pub(super) fn has_room(&self, parameter: ParameterId, step: u64) -> bool {
        let is_new = !self.open.contains_key(&parameter) && self.open.len() < MAX_PARAMETERS;
        is_new && step >= self.rests_until
    }

    pub(super) fn add(&mut self, parameter: ParameterId, sequence: u64, mark: u64) {
        self.open.insert(parameter, Offer { sequence, mark, outcome: None });
    }

    pub(super) fn has(&self, parameter: ParameterId, sequence: u64) -> bool {
        self.open.get(&parameter).is_some_and(|offer| offer.sequence == sequence)
    }

    pub(super) fn settle(&mut self, parameter: ParameterId, outcome: Result<()>) {
        self.open.entry(parameter).and_modify(|offer| offer.outcome = Some(outcome));
    }

    pub(super) fn sequences(&self) -> Vec<u64> {
        self.open.values().map(|offer| offer.sequence).collect()
    }

    /// Call it when the trainer has come to another `step`.
    pub(super) fn expire(&mut self, step: u64) {
        if !std::mem::take(&mut self.open).is_empty() {
            self.rests_until = step + REST_STEPS;
        }
    }
}

impl Pushes {
    /// Whether an offer for `parameter` would be sent now.
    pub fn takes_offer(&self, parameter: ParameterId) -> bool {
        let state = self.state.lock();
        !self.ordered && state.offers.has_room(parameter, state.step)
    }

    /// The mark of the offer for `parameter` that is open.
    pub fn offered(&self, parameter: ParameterId) -> Option<u64> {
        self.state.lock().offers.open.get(&parameter).map(|offer| offer.mark)
    }

    /// Makes the offer with this mark a push. False if there is none, or the servers have refused it.
    pub fn confirm(&self, parameter: ParameterId, mark: u64) -> bool {
        let state = &mut *self.state.lock();
        let is_good = |it: &Offer| it.mark == mark && !matches!(it.outcome, Some(Err(_)));
        if state.ending || !state.offers.open.get(&parameter).is_some_and(is_good) {
            return false;
        }
        let is_staged = state.offers.open.remove(&parameter).is_some_and(|it| it.outcome.is_some());
        state.pushed.extend(is_staged.then_some(parameter));
        state.unawaited = false;
        true
    }
}
