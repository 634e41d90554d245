//! The step state machine of one server. It counts trainers, never messages, so any message can
//! come twice.

use std::collections::{BTreeMap, BTreeSet};

use sateen_model::{Mode, ParameterId, Progress, Refusal, Trainer, TrainerId};

#[derive(Debug)]
pub struct Barrier {
    mode: Mode,
    members: BTreeMap<TrainerId, Member>,
    /// In sync mode, the steps that are applied. Otherwise, the step that the job began with.
    applied: u64,
    applying: bool,
    /// No step beyond the least of these is applied.
    holds: BTreeMap<HoldId, u64>,
    next_hold: u64,
}

#[derive(Debug, Default)]
struct Member {
    progress: Progress,
    /// The incarnation that made that progress.
    incarnation: u32,
    /// Incarnations up to this one are refused.
    fenced: u32,
    left: bool,
}

/// A step that every member has ended, for the shards to apply.
#[derive(Clone, Debug, PartialEq)]
pub struct Closing {
    /// From 0.
    pub step: u64,
    /// Those whose pushes count, in order.
    pub trainers: Vec<Trainer>,
    pub pushed: BTreeSet<ParameterId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Admission {
    Open,
    /// The trainer has ended that step, so this can only be a late copy of an earlier message.
    Past,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct HoldId(u64);

impl HoldId {
    /// The one hold that outlasts its master. Once a server may have switched optimizers at some
    /// step, no other may go past that step without switching.
    pub const PIN: Self = Self(0);
}

impl Barrier {
    /// All `trainers` are members from `step` on, whether or not they have connected. Each comes
    /// with the steps that it has ended, which in sync mode are `step`.
    pub fn new(
        mode: Mode,
        trainers: impl IntoIterator<Item = (TrainerId, u64)>,
        step: u64,
    ) -> Self {
        let member =
            |ended| Member { progress: Progress { ended, pushed: vec![] }, ..Member::default() };
        let members = trainers.into_iter().map(|(id, ended)| (id, member(ended))).collect();
        Self { mode, members, applied: step, applying: false, holds: BTreeMap::new(), next_hold: 0 }
    }

    /// The job's step: how many steps every trainer has had applied.
    pub fn step(&self) -> u64 {
        if self.mode == Mode::Sync { self.applied } else { self.ended_by_all() }
    }

    /// The steps that each trainer has ended, in their order.
    pub fn ended(&self) -> Vec<u64> {
        self.members.values().map(|member| member.progress.ended).collect()
    }

    /// Whether the job's step is final.
    pub fn is_over(&self) -> bool {
        self.members.values().all(|member| member.left) && self.step() == self.ended_by_all()
    }

    fn ended_by_all(&self) -> u64 {
        let ended = |member: &Member| member.progress.ended;
        let slowest = self.members.values().filter(|member| !member.left).map(ended).min();
        slowest.or_else(|| self.members.values().map(ended).max()).unwrap_or(self.applied)
    }

    fn member(&mut self, id: TrainerId) -> Result<&mut Member, Refusal> {
        self.members.get_mut(&id).ok_or_else(|| unknown(id))
    }

    /// Whether a trainer's message about `step` still has an effect.
    pub fn admit(&self, trainer: Trainer, step: u64) -> Result<Admission, Refusal> {
        let open = (self.mode == Mode::Sync).then_some(self.applied);
        let id = trainer.id;
        let member = self.members.get(&id).ok_or_else(|| unknown(id))?;
        if member.left {
            return Err(Refusal::Fenced(format!("{id} has finished, and can take no more steps")));
        }
        if trainer.incarnation <= member.fenced {
            return Err(Refusal::Fenced(format!("{id} has ended, or has connected again since")));
        }
        match member.progress.ended {
            ended if step < ended => Ok(Admission::Past),
            ended if step == ended && open.is_none_or(|open| step == open) => Ok(Admission::Open),
            _ => Err(Refusal::Invalid(format!("step {step} has not begun for {id}"))),
        }
    }

    pub fn end(&mut self, trainer: Trainer, progress: Progress) -> Result<(), Refusal> {
        if self.admit(trainer, progress.ended.wrapping_sub(1))? == Admission::Open {
            let member = self.member(trainer.id)?;
            (member.progress, member.incarnation) = (progress, trainer.incarnation);
        }
        Ok(())
    }

    /// Whether a trainer that has ended `ended` steps may begin the next.
    pub fn may_go_on(&self, ended: u64) -> bool {
        match self.mode {
            Mode::Sync => ended <= self.applied,
            Mode::Async => true,
            Mode::Bounded { staleness } => ended <= self.ended_by_all().saturating_add(staleness),
        }
    }

    /// Whether `by` may give a dense tensor its first values: only when each trainer before it has
    /// gone past the current step, or left, without doing so. A reader comes after all trainers.
    pub fn may_initialize(&self, by: Option<TrainerId>) -> bool {
        let step = by.and_then(|id| self.members.get(&id)).map(|member| member.progress.ended);
        let mut earlier = self.members.iter().take_while(|(id, _)| by.is_none_or(|by| **id < by));
        earlier
            .all(|(_, member)| member.left || step.is_some_and(|step| member.progress.ended > step))
    }

    /// A step that the trainer has ended still counts. One that it has only begun does not.
    pub fn leave(&mut self, trainer: Trainer) -> Result<(), Refusal> {
        let member = self.member(trainer.id)?;
        member.left |= trainer.incarnation > member.fenced;
        Ok(())
    }

    /// Returns how far the trainer came, and whether it has left.
    pub fn fence(&mut self, trainer: Trainer) -> Result<(Progress, bool), Refusal> {
        let member = self.member(trainer.id)?;
        member.fenced = member.fenced.max(trainer.incarnation);
        Ok((member.progress.clone(), member.left))
    }

    /// Takes the `end` that a fenced trainer sent to some servers only. Its pushes are all here,
    /// because a trainer ends a step only once they are acknowledged.
    pub fn settle(
        &mut self,
        trainer: Trainer,
        furthest: Progress,
        leaves: bool,
    ) -> Result<(), Refusal> {
        let member = self.member(trainer.id)?;
        if furthest.ended > member.progress.ended + 1 {
            return Err(Refusal::Invalid(format!("{} cannot have come that far", trainer.id)));
        }
        if furthest.ended > member.progress.ended {
            (member.progress, member.incarnation) = (furthest, trainer.incarnation);
        }
        member.left |= leaves;
        Ok(())
    }

    /// The next step to apply, if it is due. Call [`Self::applied`] when the shards have it.
    pub fn close(&mut self) -> Option<Closing> {
        let step = self.applied;
        let held = self.holds.values().any(|&last| last <= step);
        if self.mode != Mode::Sync || self.applying || held || self.ended_by_all() <= step {
            return None;
        }
        self.applying = true;
        let ended = self.members.iter().filter(|(_, member)| member.progress.ended > step);
        Some(Closing {
            step,
            trainers: ended
                .clone()
                .map(|(&id, member)| Trainer { id, incarnation: member.incarnation })
                .collect(),
            pushed: ended.flat_map(|(_, member)| member.progress.pushed.iter().copied()).collect(),
        })
    }

    pub fn applied(&mut self) {
        assert!(self.applying);
        (self.applied, self.applying) = (self.applied + 1, false);
    }

    /// Keeps the job's step, in sync mode, from passing the returned one. Unless another hold is in
    /// the way, that includes a step which every member has ended, so a trainer's last step is in
    /// the job's last checkpoint.
    pub fn hold(&mut self) -> (HoldId, u64) {
        self.next_hold += 1;
        (HoldId(self.next_hold), self.hold_as(HoldId(self.next_hold)))
    }

    /// Takes [`HoldId::PIN`], unless it is taken, and returns its step.
    pub fn pin(&mut self) -> u64 {
        self.hold_as(HoldId::PIN)
    }

    fn hold_as(&mut self, hold: HoldId) -> u64 {
        let others = self.holds.values().copied().filter(|_| self.mode == Mode::Sync);
        let step = others.fold(self.ended_by_all(), u64::min);
        *self.holds.entry(hold).or_insert(step)
    }

    /// Lets this server catch up with one that was held at a later step.
    pub fn move_hold(&mut self, hold: HoldId, step: u64) -> Result<(), Refusal> {
        let released = || Refusal::Fenced("a later master has released this hold".into());
        let last = self.holds.get_mut(&hold).ok_or_else(released)?;
        *last = step.max(*last);
        Ok(())
    }

    /// All but the pin.
    pub fn release_all(&mut self) {
        self.holds.retain(|&hold, _| hold == HoldId::PIN);
    }

    pub fn release(&mut self, hold: HoldId) {
        self.holds.remove(&hold);
    }
}

fn unknown(id: TrainerId) -> Refusal {
    Refusal::Invalid(format!("this job has no {id}"))
}

#[cfg(test)]
mod tests;
