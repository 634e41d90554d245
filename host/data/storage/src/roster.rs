//! The roster, which alone decides who takes part in a step, when it closes and under which
//! optimizer, and who has which piece. It also keeps the parameters' names and the trainers' notes.
//!
//! The roster's backups replay the requests that changed it, and so reach the same state.

mod barrier;
mod catalog;
mod queue;
mod review;
mod taking;

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};

use sateen_model::{
    Closing, MAX_PARAMETERS, Mode, NoteChange, Parameter, ParameterId, Position, Refusal, Reply,
    Request, Switch, Trainer, TrainerId,
};
use serde::{Deserialize, Serialize};

use crate::change_buffer::{ChangeBuffer, changes};
use crate::replica::State;
use crate::schema::Schemas;
use barrier::{Barrier, Participation};
use catalog::Catalog;
use queue::Queue;

pub(crate) struct Roster {
    shared: Shared,
    changes_out: ChangeBuffer,
    /// The steps at which the job is held. It stops at the lowest. Holds are not replicated.
    holds: BTreeMap<HoldId, u64>,
    /// Counts the events that can end a wait, other than a new step or one trainer's end of a step.
    membership_changes: u64,
    /// Why this copy has refused a step. After a failover, the trainers get the same answer anew.
    refusal: Option<String>,
    pub(crate) changes: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Shared {
    barrier: Barrier,
    queues: BTreeMap<String, Queue>,
    /// The dense tensors that are known to have values.
    initialized: BTreeSet<ParameterId>,
    /// The latest switch of optimizer versions, with its first step.
    switch: Option<(Switch, u64)>,
    catalog: Catalog,
    first_step: u64,
    notes: BTreeMap<String, String>,
    /// Whether a note has changed after pieces were asked for.
    has_noted_pieces: bool,
    /// Whether any trainer has ended a step in which it pushed.
    has_pushed: bool,
}

#[derive(Serialize, Deserialize)]
enum Change<'a> {
    Whole(Box<Cow<'a, Shared>>),
    Asked(Cow<'a, Request>),
    Closed,
    Applied((u64, Option<u64>)),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct HoldId(pub u64);

/// Whether a request has changed the roster, and its answer unless it must wait.
type Handled = Result<(bool, Option<Reply>), Refusal>;

impl Roster {
    /// A roster at `start`. It uses `start.trainers` only if that has an entry for each trainer.
    pub(crate) fn new(mode: Mode, trainers: &[TrainerId], start: &Position) -> Self {
        let is_known = mode != Mode::Sync && start.trainers.len() == trainers.len();
        let ended = |place: usize| if is_known { start.trainers[place] } else { start.step };
        let trainers = trainers.iter().enumerate().map(|(place, &id)| (id, ended(place)));
        let queues = start.pieces.iter().map(|(name, it)| (name.clone(), Queue::new(it.clone())));
        let mut barrier = Barrier::new(mode, trainers, start.step);
        barrier.amendments = start.amendments;
        let mut catalog = Catalog::default();
        catalog.dropped.clone_from(&start.dropped);
        let shared = Shared {
            barrier,
            queues: queues.collect(),
            initialized: BTreeSet::new(),
            switch: None,
            catalog,
            first_step: start.first_step,
            notes: start.notes.clone(),
            has_noted_pieces: false,
            has_pushed: false,
        };
        Self {
            shared,
            changes_out: ChangeBuffer::default(),
            holds: BTreeMap::new(),
            membership_changes: 0,
            refusal: None,
            changes: 0,
        }
    }

    /// Lists the parameters that the shards begin with. If `is_resumed`, an earlier run made them.
    pub(crate) fn with_stored(mut self, stored: Vec<Parameter>, is_resumed: bool) -> Self {
        self.shared.catalog = self.shared.catalog.with_stored(stored, is_resumed);
        self
    }

    pub(crate) fn step(&self) -> u64 {
        self.shared.barrier.step()
    }

    pub(crate) fn held_up(&self) -> Vec<TrainerId> {
        self.shared.barrier.held_up()
    }

    /// A change marker. While it stays the same, so do all answers but to [`Request::AwaitTurn`].
    pub(crate) fn mark(&self) -> (u64, u64) {
        (self.step(), self.membership_changes)
    }

    pub(crate) fn closing(&self) -> Option<&Closing> {
        self.shared.barrier.closing.as_ref()
    }

    /// Answers a request. `None` means to ask again after the roster has changed.
    pub(crate) fn ask(&mut self, request: &Request) -> Result<Option<Reply>, Refusal> {
        let (has_changed, reply) = self.handle(request)?;
        if has_changed {
            self.note(Change::Asked(Cow::Borrowed(request)));
            self.close_if_due();
        }
        Ok(reply)
    }

    /// Records that every replica of every shard has applied the closing with this key.
    pub(crate) fn applied(&mut self, key: (u64, Option<u64>)) {
        if self.note_applied(key) {
            self.note(Change::Applied(key));
            self.close_if_due();
        }
    }

    fn note(&mut self, change: Change<'_>) {
        self.changes += 1;
        self.changes_out.add(|| change);
    }

    fn note_applied(&mut self, key: (u64, Option<u64>)) -> bool {
        let Shared { barrier, queues, catalog, initialized, .. } = &mut self.shared;
        let Some(closing) = barrier.applied(key) else { return false };
        queues.values_mut().for_each(|queue| queue.applied(barrier.step()));
        if let Some(amendment) = closing.amendment {
            for parameter in amendment.dropped().filter(|it| catalog.remove(it, closing.step)) {
                initialized.remove(&parameter.id());
                barrier.forget_pushes(parameter.id());
            }
            self.membership_changes += 1;
        }
        true
    }

    pub(crate) fn close_if_due(&mut self) {
        if self.holds.values().all(|&last| last > self.step()) && self.close() {
            self.note(Change::Closed);
        }
    }

    fn close(&mut self) -> bool {
        let Shared { barrier, switch, .. } = &mut self.shared;
        barrier.close_amendment() || barrier.close(switch.as_ref().map(|(switch, _)| switch))
    }

    /// In sync mode, holds the job at `step`, or at the open step if that is later, and returns
    /// which. A step that all trainers have ended closes first, so the last checkpoint includes it.
    pub(crate) fn hold(&mut self, hold: HoldId, step: u64) -> u64 {
        self.close_if_due();
        *self.holds.entry(hold).or_insert(step.max(self.shared.barrier.open_step()))
    }

    /// The job's position, once it has reached `hold`.
    pub(crate) fn reached(&self, hold: HoldId) -> Result<Option<Position>, Refusal> {
        let Shared { barrier, queues, first_step, notes, catalog, .. } = &self.shared;
        let position = || Position {
            step: barrier.step(),
            trainers: barrier.ended(),
            pieces: queues.iter().map(|(name, queue)| (name.clone(), queue.saved())).collect(),
            first_step: *first_step,
            notes: notes.clone(),
            amendments: barrier.amendments,
            dropped: catalog.dropped.clone(),
        };
        let step = *self.holds.get(&hold).ok_or(Refusal::StaleMap)?;
        Ok((barrier.step() >= step && !barrier.is_amending()).then(position))
    }

    /// Releases `hold`, or all holds if it is `None`.
    pub(crate) fn release(&mut self, hold: Option<HoldId>) {
        self.holds.retain(|own, _| hold.is_some_and(|hold| hold != *own));
        self.membership_changes += 1;
    }

    fn handle(&mut self, request: &Request) -> Handled {
        if let Request::End(trainer, progress) = request
            && let Some(held_up) = self.check_model(*trainer, progress.ended)
        {
            return held_up;
        }
        let Shared {
            barrier,
            queues,
            initialized,
            switch,
            catalog,
            first_step,
            notes,
            has_pushed,
            ..
        } = &mut self.shared;
        let (has_changed, is_due) = match request {
            Request::Claim(parameter) => (catalog.claim(parameter)?, true),
            Request::Open(parameter) => {
                let is_news = catalog.open(parameter);
                self.membership_changes += u64::from(is_news);
                (is_news, true)
            }
            Request::Find { name, waits } => {
                let found = catalog.get(name).cloned().map(Box::new);
                let is_due = found.is_some() || !waits || barrier.is_over();
                let reply = || Reply::Found(found.ok_or_else(|| catalog.unknown(name)));
                return Ok((false, is_due.then(reply)));
            }
            Request::Parameters => return Ok((false, Some(Reply::Parameters(catalog.list())))),
            Request::Generation(name) => {
                return Ok((false, Some(Reply::Step(catalog.generation(name)))));
            }
            Request::JustDropped(name) => {
                return Ok((false, Some(Reply::Step(catalog.just_dropped(name, barrier.step())))));
            }
            Request::Revision => {
                let reply = barrier.closing.is_none().then(|| Reply::Step(barrier.revision()));
                return Ok((false, reply));
            }
            Request::Amend(share) => barrier.amend(share)?,
            Request::FirstStep => return Ok((false, Some(Reply::Step(*first_step)))),
            Request::ReadNote(name) => {
                return Ok((false, Some(Reply::Note(notes.get(name).cloned()))));
            }
            Request::ChangeNote(change) => {
                let (has_changed, reply) = change_note(notes, change)?;
                self.shared.has_noted_pieces |=
                    has_changed && queues.values().any(|it| it.was_asked);
                return Ok((has_changed, reply));
            }
            Request::ForgetPieces(name) => (queues.remove(name).is_some(), true),
            Request::Review => return Ok((false, Some(Reply::Review(self.review().into())))),
            Request::Take(take) => return self.take(take),
            Request::Admit(trainer) => return self.admit(*trainer),
            Request::End(trainer, progress) => {
                if progress.pushed.len().max(progress.withdrawn.len()) > MAX_PARAMETERS {
                    return Err(Refusal::Invalid(format!(
                        "a step can name at most {MAX_PARAMETERS} parameters"
                    )));
                }
                let is_new = barrier.end(*trainer, progress)?;
                *has_pushed |= is_new && !progress.pushed.is_empty();
                let is_gone = barrier.member(trainer.id).part == Participation::Gone;
                self.membership_changes += u64::from(is_new && is_gone);
                let reply = if is_gone {
                    Reply::Dismissed(progress.ended)
                } else {
                    let switch = switch.as_ref().map_or(0, |(last, _)| last.number);
                    Reply::Ended { step: barrier.step(), switch }
                };
                return Ok((is_new, barrier.may_go_on(progress.ended).then_some(reply)));
            }
            Request::Finish(trainer) => {
                let stays = barrier.current(*trainer).is_ok_and(|member| !member.has_left());
                if stays {
                    self.set_aside(trainer.id, Participation::Finished);
                }
                (stays, true)
            }
            Request::AwaitTurn(parameter, by) => {
                let is_done = initialized.contains(parameter);
                let is_due = is_done || barrier.may_initialize(*by);
                return Ok((false, is_due.then_some(Reply::Turn(!is_done))));
            }
            Request::Initialized(parameter) => {
                (initialized.len() < MAX_PARAMETERS && initialized.insert(*parameter), true)
            }
            Request::AwaitStep(step) => {
                (false, (barrier.step() >= *step && !barrier.is_amending()) || barrier.is_over())
            }
            Request::Dismiss(trainer) => match barrier.current(*trainer) {
                // A trainer that has never connected has no step to end.
                Ok(member) if !member.has_left() && trainer.incarnation > 0 => {
                    let is_new = !std::mem::replace(&mut member.is_dismissed, true);
                    self.membership_changes += u64::from(is_new);
                    (is_new, false)
                }
                _ => (false, true),
            },
            Request::Exit { trainer, leaves, retracts } => {
                self.exit(*trainer, *leaves, *retracts);
                (true, true)
            }
            Request::Switch(new) => {
                let is_new = switch.as_ref().is_none_or(|(last, _)| last.number < new.number);
                switch.take_if(|_| is_new);
                let (_, step) = switch.get_or_insert_with(|| (new.clone(), barrier.open_step()));
                return Ok((is_new, (barrier.step() >= *step).then_some(Reply::Step(*step))));
            }
        };
        Ok((has_changed, is_due.then(|| Reply::Step(self.step()))))
    }

    /// Sets a trainer's `part` and takes back its pieces. Only steps that it has ended still count.
    fn set_aside(&mut self, id: TrainerId, part: Participation) {
        let Shared { barrier, queues, .. } = &mut self.shared;
        let member = barrier.member(id);
        (member.part, member.amending) = (part, None);
        queues.values_mut().for_each(|queue| queue.take_back(id, member.progress.ended));
        self.membership_changes += 1;
    }

    fn admit(&mut self, trainer: Trainer) -> Handled {
        let member = self.shared.barrier.member(trainer.id);
        let (is_new, part) = (trainer.incarnation > member.incarnation, member.part);
        if is_new {
            (member.incarnation, member.turn, member.amended) = (trainer.incarnation, 0, 0);
            (member.has_exited, member.is_dismissed, member.is_held_up) = (false, false, false);
            self.set_aside(trainer.id, part);
            if part != Participation::Finished {
                self.shared.barrier.activate(trainer.id);
            }
        }
        Ok((is_new, Some(Reply::Step(self.shared.barrier.current(trainer)?.progress.ended))))
    }

    /// Steps wait for a trainer that will restart, to keep runs repeatable, unless it takes pieces.
    /// They wait for a rank, which `retracts`, even then: the others' gradients may include its own.
    fn exit(&mut self, trainer: Trainer, leaves: bool, retracts: bool) {
        let barrier = &mut self.shared.barrier;
        if retracts && trainer.incarnation >= barrier.member(trainer.id).incarnation {
            barrier.retract(trainer.id);
        }
        let member = barrier.member(trainer.id);
        if trainer.incarnation >= member.incarnation {
            (member.incarnation, member.has_exited) = (trainer.incarnation, true);
            let part = match member.part {
                _ if leaves => Participation::Gone,
                Participation::Active if member.turn > 0 && !retracts => Participation::Idle,
                part => part,
            };
            self.set_aside(trainer.id, part);
        }
    }
}

fn change_note(notes: &mut BTreeMap<String, String>, change: &NoteChange) -> Handled {
    let NoteChange { name, text, .. } = change;
    let is_due = change.follows(notes.get(name).map(String::as_str));
    if is_due {
        let others = notes.iter().filter(|(other, _)| *other != name);
        change.check_room(others.map(|(name, text)| name.len() + text.len()).sum())?;
        notes.insert(name.clone(), text.clone());
    }
    Ok((is_due, Some(Reply::Note(notes.get(name).cloned()))))
}

impl State for Roster {
    fn changes_out(&mut self) -> &mut ChangeBuffer {
        &mut self.changes_out
    }

    fn replay(&mut self, entry: &[u8], _: &Schemas) -> Result<(), Refusal> {
        changes(entry).try_for_each(|change| {
            match change? {
                Change::Whole(shared) => self.shared = shared.into_owned(),
                Change::Asked(request) => _ = self.handle(&request)?,
                Change::Closed => _ = self.close(),
                Change::Applied(key) => _ = self.note_applied(key),
            }
            Ok(())
        })
    }

    fn begin_copy(&mut self) {
        self.changes_out.add(|| Change::Whole(Cow::Borrowed(&self.shared).into()));
    }

    fn copy_more(&mut self) -> bool {
        false
    }

    fn clear(&mut self) -> Box<dyn Send> {
        *self = Self::new(Mode::Sync, &[], &Position::default());
        Box::new(())
    }

    fn bytes(&self) -> u64 {
        0
    }
}

#[cfg(test)]
mod tests;

#[cfg(test)]
mod properties;
