//! The step barrier: who takes part in a step, and when it closes. It counts trainers, never
//! messages, so any message can come twice.

use std::collections::BTreeMap;

use sateen_model::{
    Amend, Amendment, Closing, Mode, Progress, PushId, Refusal, Switch, Trainer, TrainerId,
};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Barrier {
    mode: Mode,
    members: BTreeMap<TrainerId, Member>,
    /// In sync mode, the number of applied steps. Otherwise, the step that the job began with.
    applied: u64,
    /// The number of applied amendments.
    pub(super) amendments: u64,
    /// The next step or amendment, while the shards apply it.
    pub(super) closing: Option<Closing>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Member {
    pub(super) part: Participation,
    pub(super) progress: Progress,
    /// The incarnation that reported `progress`, and the latest incarnation.
    progressed: u32,
    pub(super) incarnation: u32,
    pub(super) has_exited: bool,
    /// Whether the trainer is to leave at the end of its step, or of its piece if it takes pieces.
    pub(super) is_dismissed: bool,
    /// Whether the trainer's end of a step waits for the check that the model fits the checkpoint.
    pub(super) is_held_up: bool,
    /// The number of the trainer's last request for a piece; 0 for none.
    pub(super) turn: u64,
    /// The trainer's pending share of an amendment, and the turn of its last applied share.
    pub(super) amending: Option<Amend>,
    pub(super) amended: u64,
}

/// The part that a member takes. Steps wait only for active ones.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) enum Participation {
    Active,
    /// The trainer waits for a piece, or for a restart after it has taken pieces.
    Idle,
    /// The trainer has said that it is done, which holds for its later incarnations too.
    Finished,
    /// The trainer has left or is unknown. The same instance may join again.
    #[default]
    Gone,
}

impl Barrier {
    /// All `trainers` are members from `step` on, whether or not they have connected. Each comes
    /// with the steps that it has ended, which in sync mode are `step`.
    pub(super) fn new(
        mode: Mode,
        trainers: impl Iterator<Item = (TrainerId, u64)>,
        step: u64,
    ) -> Self {
        let member = |ended| Member {
            part: Participation::Active,
            progress: Progress::at(ended),
            ..Member::default()
        };
        let members = trainers.map(|(id, ended)| (id, member(ended))).collect();
        Self { mode, members, applied: step, amendments: 0, closing: None }
    }

    /// The job's step: how many steps every trainer has had applied.
    pub(super) fn step(&self) -> u64 {
        if self.mode == Mode::Sync { self.applied } else { self.ended_by_all() }
    }

    /// The first step that can still be joined, held back or given another optimizer.
    pub(super) fn open_step(&self) -> u64 {
        self.step().saturating_add((self.closing.is_some() && !self.is_amending()).into())
    }

    /// Whether the shards are applying an amendment.
    pub(super) fn is_amending(&self) -> bool {
        self.closing.as_ref().is_some_and(|closing| closing.amendment.is_some())
    }

    /// A number that changes whenever the model does.
    pub(super) fn revision(&self) -> u64 {
        self.ended().into_iter().chain([self.amendments]).fold(self.applied, u64::wrapping_add)
    }

    /// The steps that each trainer has ended, in their order. Empty in sync mode.
    pub(super) fn ended(&self) -> Vec<u64> {
        let members = self.members.values().filter(|_| self.mode != Mode::Sync);
        members.map(|member| member.progress.ended).collect()
    }

    /// Whether the job's step is final.
    pub(super) fn is_over(&self) -> bool {
        self.members.values().all(Member::has_left)
            && !self.is_amending()
            && self.step() >= self.ended_by_all()
    }

    fn ended_by_all(&self) -> u64 {
        let ended = |member: &Member| member.progress.ended;
        let slowest =
            self.members.values().filter(|it| it.part == Participation::Active).map(ended).min();
        slowest.or_else(|| self.members.values().map(ended).max()).unwrap_or(self.applied)
    }

    /// Whether every active trainer has ended `ended` steps, or would have if it were not held up.
    pub(super) fn have_all_come_to(&self, ended: u64) -> bool {
        let mut active = self.members.values().filter(|it| it.part == Participation::Active);
        active.all(|it| it.is_held_up || it.progress.ended >= ended)
    }

    /// The member `id`. An unknown trainer is added as [`Participation::Gone`].
    pub(super) fn member(&mut self, id: TrainerId) -> &mut Member {
        self.members.entry(id).or_default()
    }

    /// The trainer's member. Refuses an incarnation that has exited or is not the latest.
    pub(super) fn current(
        &mut self,
        Trainer { id, incarnation }: Trainer,
    ) -> Result<&mut Member, Refusal> {
        let unknown = || Refusal::Invalid(format!("this job has no {id}"));
        let member = self.members.get_mut(&id).ok_or_else(unknown)?;
        if member.has_exited || member.incarnation != incarnation {
            return Err(Refusal::Fenced(format!("{id} has ended, or has connected again since")));
        }
        Ok(member)
    }

    /// Makes a member active, so that steps wait for it from the open step on.
    pub(super) fn activate(&mut self, id: TrainerId) {
        let (step, member) = (self.open_step(), self.member(id));
        if member.part != Participation::Active && member.progress.ended < step {
            member.progress = Progress::at(step);
        }
        member.part = Participation::Active;
    }

    /// Records the trainer's end of a step. Returns false if it had ended that step already.
    pub(super) fn end(&mut self, trainer: Trainer, progress: &Progress) -> Result<bool, Refusal> {
        let (open, id) = ((self.mode == Mode::Sync).then(|| self.open_step()), trainer.id);
        let member = self.current(trainer)?;
        if (1..=member.progress.ended).contains(&progress.ended) {
            return Ok(false);
        }
        member.check_stays(id)?;
        let step = progress.ended.wrapping_sub(1);
        if member.part == Participation::Idle
            || step != member.progress.ended
            || open.is_some_and(|it| it != step)
        {
            return Err(Refusal::Invalid(format!("step {step} has not begun for {id}")));
        }
        (member.progress, member.progressed) = (progress.clone(), trainer.incarnation);
        member.is_held_up = false;
        if member.is_dismissed && member.turn == 0 {
            member.part = Participation::Gone;
        }
        Ok(true)
    }

    /// In sync mode, takes back a member's end of the open step, whose pushes then count nowhere.
    pub(super) fn retract(&mut self, id: TrainerId) {
        let (open, is_sync) = (self.open_step(), self.mode == Mode::Sync);
        let member = self.member(id);
        if is_sync && member.progress.ended > open {
            member.progress = Progress::at(open);
        }
    }

    /// Records a share of an amendment. Returns whether it is new, and whether it is applied.
    pub(super) fn amend(&mut self, share: &Amend) -> Result<(bool, bool), Refusal> {
        let member = self.current(share.trainer)?;
        if share.turn <= member.amended {
            return Ok((false, true));
        }
        member.check_stays(share.trainer.id)?;
        let is_news = member.amending.is_none();
        member.amending.get_or_insert_with(|| share.clone());
        Ok((is_news, false))
    }

    /// The trainers that wait for another trainer, and not for the shards.
    pub(super) fn held_up(&self) -> Vec<TrainerId> {
        let slowest = self.ended_by_all();
        let most = match self.mode {
            Mode::Sync => slowest.max(self.open_step()),
            Mode::Async => u64::MAX,
            Mode::Bounded { staleness } => slowest.saturating_add(staleness),
        };
        let waits = |it: &Member| match it.part {
            Participation::Active => it.progress.ended > most,
            part => part == Participation::Idle,
        };
        self.members.iter().filter(|(_, it)| waits(it)).map(|(id, _)| *id).collect()
    }

    /// Whether a trainer that has ended `ended` steps may begin the next.
    pub(super) fn may_go_on(&self, ended: u64) -> bool {
        match self.mode {
            Mode::Sync => ended <= self.applied,
            Mode::Async => true,
            Mode::Bounded { staleness } => ended <= self.ended_by_all().saturating_add(staleness),
        }
    }

    /// Whether `by` may initialize a dense tensor: only once each trainer before it has passed the
    /// current step, or is inactive, without doing so. A reader (`None`) comes after all trainers.
    pub(super) fn may_initialize(&self, by: Option<TrainerId>) -> bool {
        let step = by.and_then(|id| self.members.get(&id)).map(|member| member.progress.ended);
        let mut earlier = self.members.iter().take_while(|(id, _)| by.is_none_or(|by| **id < by));
        earlier.all(|(_, it)| {
            let has_passed =
                |step| it.is_held_up || it.amending.is_some() || it.progress.ended > step;
            it.part != Participation::Active || step.is_some_and(has_passed)
        })
    }

    /// Closes the next step, if every member has ended it. Call [`Self::applied`] when the shards
    /// have it.
    pub(super) fn close(&mut self, switch: Option<&Switch>) -> bool {
        let step = self.applied;
        if self.mode != Mode::Sync || self.closing.is_some() || self.ended_by_all() <= step {
            return false;
        }
        let mut closing = Closing { step, switch: switch.cloned(), ..Closing::default() };
        for (&id, member) in self.members.iter().filter(|(_, it)| it.progress.ended > step) {
            let trainer = Trainer { id, incarnation: member.progressed };
            let Progress { pushed, tunings, withdrawn, .. } = &member.progress;
            closing.trainers.push(trainer);
            closing
                .withdrawn
                .extend(withdrawn.iter().map(|&sequence| PushId { trainer, sequence }));
            for &parameter in pushed.iter().filter(|&&it| closing.pushed.insert(it)) {
                tunings
                    .get(parameter)
                    .into_iter()
                    .for_each(|it| closing.tunings.insert(parameter, it));
            }
        }
        self.closing = Some(closing);
        true
    }

    /// Closes an amendment if any is pending. In sync mode, no other trainer may still be reading.
    pub(super) fn close_amendment(&mut self) -> bool {
        let is_reading = |it: &Member| {
            it.part == Participation::Active
                && it.amending.is_none()
                && !it.is_held_up
                && it.progress.ended <= self.applied
        };
        let shares = self.members.values().filter_map(|member| member.amending.as_ref());
        if self.closing.is_some()
            || shares.clone().next().is_none()
            || (self.mode == Mode::Sync && self.members.values().any(is_reading))
        {
            return false;
        }
        let amendment = Amendment {
            number: self.amendments.saturating_add(1),
            shares: shares.cloned().collect(),
        };
        self.closing =
            Some(Closing { step: self.step(), amendment: Some(amendment), ..Closing::default() });
        true
    }

    /// Forgets pushes to `dropped`, so that a later parameter of that name counts no update.
    pub(super) fn forget_pushes(&mut self, dropped: sateen_model::ParameterId) {
        self.members.values_mut().for_each(|it| it.progress.pushed.retain(|&id| id != dropped));
    }

    /// Marks the closing with this key as applied and returns it, unless that is done already.
    pub(super) fn applied(&mut self, key: (u64, Option<u64>)) -> Option<Closing> {
        let closing = self.closing.take_if(|closing| closing.key() == key)?;
        match &closing.amendment {
            None => self.applied = self.applied.saturating_add(1),
            Some(Amendment { number, shares }) => {
                self.amendments = *number;
                for share in shares {
                    let member = self.member(share.trainer.id);
                    if member.amending.take_if(|own| own == share).is_some() {
                        member.amended = share.turn;
                    }
                }
            }
        }
        Some(closing)
    }
}

impl Member {
    pub(super) fn has_left(&self) -> bool {
        matches!(self.part, Participation::Finished | Participation::Gone)
    }

    fn check_stays(&self, id: TrainerId) -> Result<(), Refusal> {
        let how = match self.part {
            Participation::Active | Participation::Idle => return Ok(()),
            Participation::Finished => "has finished",
            Participation::Gone => "was scaled away",
        };
        Err(Refusal::Fenced(format!("{id} {how}, and can take no more steps")))
    }
}
