//! What trainers have sent and been told, kept apart from any server, and the checks that can be
//! made against it while the job runs.

mod maps;

use std::collections::{BTreeMap, BTreeSet};

use sateen_model::{Closing, Epoch, Mode, Position, ServerId, ShardId, Trainer};
use sateen_storage::Receipt;

use crate::Event;
use crate::job::{FIRST_ROW, Job, UNIT, trainer_id};
use crate::runtime::{check, count, trace};
pub(crate) use maps::check_change;

/// A piece, and one of its records.
pub(crate) type Record = (u64, u64);

/// One part of a push. Its place in the history names its row.
#[derive(Debug)]
pub(crate) struct Sent {
    pub(crate) trainer: Trainer,
    pub(crate) step: u64,
    /// `None` for the dense tensor.
    pub(crate) shard: Option<ShardId>,
    pub(crate) record: Option<Record>,
    is_written: bool,
    pub(crate) is_acknowledged: bool,
    /// In sync mode, what its step must add for it.
    pub(crate) share: f32,
}

#[derive(Default)]
pub(crate) struct History {
    pub(crate) sent: Vec<Sent>,
    /// The steps whose end a trainer has begun to tell of.
    ends: BTreeSet<(u64, Trainer)>,
    pub(crate) closings: Vec<Closing>,
    pieces: BTreeSet<u64>,
    /// Without it, no piece is done twice.
    pub(crate) has_lost_a_trainer: bool,
    /// For each shard, the latest term in which a write was acknowledged, and by whom.
    owners: BTreeMap<ShardId, (Epoch, ServerId)>,
    /// The first step of each version that was swapped in for the table, by its tag.
    pub(crate) swaps: BTreeMap<usize, u64>,
    /// The servers that have died or gone silent since every shard last had all its copies.
    blows: BTreeSet<ServerId>,
}

impl History {
    /// Returns the history so far.
    pub(crate) fn start_over(&mut self) -> Self {
        let swaps = self.swaps.keys().map(|&tag| (tag, 0)).collect();
        std::mem::replace(self, Self { swaps, ..Self::default() })
    }

    /// The furthest that a trainer has pushed in.
    pub(crate) fn step(&self) -> u64 {
        self.sent.iter().map(|sent| sent.step).max().unwrap_or(0)
    }

    /// Returns its place.
    pub(crate) fn send_dense(&mut self, trainer: Trainer, step: u64) -> usize {
        let (shard, record, is_written, is_acknowledged, share) = Default::default();
        self.sent.push(Sent { trainer, step, shard, record, is_written, is_acknowledged, share });
        self.sent.len() - 1
    }

    pub(crate) fn send_row(
        &mut self,
        job: &Job,
        trainer: Trainer,
        step: u64,
        record: Option<Record>,
    ) -> usize {
        let place = self.send_dense(trainer, step);
        let sent = &mut self.sent[place];
        (sent.shard, sent.record) = (Some(job.sharding.of_row(FIRST_ROW + place as u64)), record);
        place
    }

    /// Whether it is new to all servers, and this one has a successor that has served.
    pub(crate) fn written(&mut self, place: usize, receipt: Receipt) -> bool {
        let is_new = !std::mem::replace(&mut self.sent[place].is_written, true);
        let is_stale = self.owners.get(&receipt.shard).is_some_and(|it| it.0 > receipt.term);
        if is_stale {
            count(Event::StaleWrite);
        }
        is_new && is_stale
    }

    pub(crate) fn acknowledged(&mut self, by: ServerId, Receipt { shard, term, .. }: Receipt) {
        let latest = self.owners.entry(shard).or_insert((term, by));
        check!(
            latest.0 != term || latest.1 == by,
            "shard {shard} has two owners in term {term}: servers {} and {by}",
            latest.1
        );
        *latest = (term, by).max(*latest);
    }

    /// Its trainer has the acknowledgement.
    pub(crate) fn settled(&mut self, place: usize) {
        self.sent[place].is_acknowledged = true;
    }

    pub(crate) fn handed_out(&mut self, piece: u64) {
        if !self.pieces.insert(piece) {
            count(Event::PieceAgain);
            check!(self.has_lost_a_trainer, "piece {piece} is handed out twice for no reason");
        }
    }

    pub(crate) fn ending(&mut self, trainer: Trainer, step: u64) {
        self.ends.insert((step, trainer));
    }

    /// A roster's owner is about to have the shards apply it.
    pub(crate) fn closed(&mut self, job: &Job, closing: &Closing) {
        let Closing { step, trainers, .. } = closing;
        if let Some(first) = self.closings.get(*step as usize) {
            return check!(first == closing, "step {step} closed as {first:?} and as {closing:?}");
        }
        trace!("step {step} closes with {} trainers", trainers.len());
        count(Event::Step);
        check!(*step == self.closings.len() as u64, "step {step} closes before an earlier one");
        let is_full = !job.is_fixed() || trainers.len() as u64 == job.trainers;
        check!(is_full && !trainers.is_empty(), "step {step} closes with only {trainers:?}");
        for trainer in trainers {
            let has_ended = self.ends.contains(&(*step, *trainer));
            check!(has_ended, "step {step} counts {}, which has not ended it", trainer.id);
        }
        let counted = self.sent.iter_mut().filter(|it| it.step == *step);
        for sent in counted.filter(|it| trainers.contains(&it.trainer)) {
            sent.share = UNIT / trainers.len() as f32;
        }
        self.closings.push(closing.clone());
    }

    /// The roster has let `trainer` go on from `step`.
    pub(crate) fn check_ended(&self, job: &Job, trainer: Trainer, step: u64) {
        match job.mode {
            Mode::Sync => check!(
                self.closings.get(step as usize).is_some_and(|it| it.trainers.contains(&trainer)),
                "{} goes on from step {step}, in which it has not counted",
                trainer.id
            ),
            Mode::Bounded { staleness } if job.is_fixed() && step >= staleness => {
                let ends = self.ends.range((step - staleness, Trainer::default())..);
                let has_ended = |id| ends.clone().any(|(_, other)| other.id == id);
                let is_near = (0..job.trainers).map(trainer_id).all(has_ended);
                check!(is_near, "{} goes on from step {step}, too far ahead", trainer.id);
            }
            Mode::Async | Mode::Bounded { .. } => {}
        }
    }

    /// Outside sync mode. `sum` is in the part's own row.
    pub(crate) fn check_applied(&self, place: usize, sum: f32) {
        let Sent { trainer, step, is_acknowledged, .. } = self.sent[place];
        check!(
            sum == UNIT || (sum == 0.0 && !is_acknowledged),
            "a push of {} in step {step} is applied {} times (row {})",
            trainer.id,
            sum / UNIT,
            FIRST_ROW + place as u64
        );
    }

    /// In sync mode, what a shard's shared row holds during `step`.
    pub(crate) fn sum_before(&self, shard: ShardId, step: u64) -> f32 {
        let earlier = self.sent.iter().filter(|it| it.shard == Some(shard) && it.step < step);
        earlier.fold(0.0, |sum, sent| sum + sent.share)
    }

    /// The records that are surely applied once the job is at `step`.
    pub(crate) fn covered(&self, job: &Job, step: u64) -> BTreeSet<Record> {
        let is_applied = |it: &&Sent| match job.mode {
            Mode::Sync => it.share > 0.0 && it.step < step,
            Mode::Async | Mode::Bounded { .. } => it.is_acknowledged,
        };
        self.sent.iter().filter(is_applied).filter_map(|sent| sent.record).collect()
    }

    /// A save has exactly its step in sync mode, and calls no piece finished that it lacks.
    pub(crate) fn check_save(&self, job: &Job, position: &Position, sums: &[(ShardId, f32)]) {
        let step = position.step;
        for &(shard, sum) in sums.iter().filter(|_| job.mode == Mode::Sync) {
            let expected = self.sum_before(shard, step);
            check!(
                sum == expected,
                "a save of step {step} has {sum} in shard {shard}, not {expected}"
            );
        }
        let Some((pieces, cursor)) = job.pieces.as_ref().zip(position.pieces.values().next())
        else {
            return;
        };
        let covered = self.covered(job, step);
        for piece in (0..cursor.next).filter(|piece| !cursor.again.contains(piece)) {
            let is_covered = pieces.locate(piece).1.all(|it| covered.contains(&(piece, it)));
            check!(
                is_covered,
                "at step {step}, piece {piece} counts as finished but is not applied"
            );
        }
    }
}
