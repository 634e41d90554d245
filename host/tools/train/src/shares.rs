//! Training on a fixed share of the records, so that runs are reproducible.

use sateen_client::Job;

use crate::Result;
use crate::examples::Examples;
use crate::record::Record;
use crate::rounds::{Cursor, Round, Split};
use crate::source::{Share, Source};

/// Gives `learn` each batch with its epoch. Instance 0 returns only when all trainers are done.
pub(crate) fn train(
    job: &Job,
    data: &mut dyn Source,
    group: &str,
    round: &Round,
    mut learn: impl FnMut(u64, &Examples) -> Result<()>,
) -> Result<()> {
    let Split::Shares { batch_size, mut steps, ref readers } = round.split else { return Ok(()) };
    let share = Share { reader: job.instance() as usize, readers: readers.len(), batch_size };
    let taken = record_place(job, group, false)?;
    let (passed, mut skipped) = steps.map_or((0, taken), |steps| (taken / steps, taken % steps));
    let (mut batch, mut next) = (Examples::default(), Examples::default());
    for epoch in round.done + passed..round.epochs {
        data.rewind()?;
        let (mut step, mut has_next) = (0, share.step(data, (skipped == 0).then_some(&mut next))?);
        while has_next {
            let is_due = skipped == 0;
            (batch, next, step, skipped) = (next, batch, step + 1, skipped.saturating_sub(1));
            // Reading ahead lets the checkpoint of the last step tell that it was the last.
            has_next = share.step(data, (skipped == 0).then_some(&mut next))?;
            if !has_next && steps.replace(step).is_none() {
                Record::update_round(job, group, |round| {
                    if let Split::Shares { steps, .. } = &mut round.split {
                        *steps = Some(step);
                    }
                })?;
            }
            if is_due {
                learn(epoch, &batch)?;
            }
        }
    }
    record_place(job, group, true)?;
    job.finish()?;
    if share.reader == 0 { await_others(job, group) } else { Ok(()) }
}

/// Waits for the group's other trainers, which in async mode may still be training.
fn await_others(job: &Job, group: &str) -> Result<()> {
    let mut awaited = 0;
    loop {
        let (step, record) = (job.wait_for_step(awaited)?, Record::read(job)?);
        let round = record.groups.get(group).and_then(|history| history.round.as_ref());
        if step < awaited || round.is_none_or(|round| round.is_through(step)) {
            return Ok(());
        }
        awaited = step + 1;
    }
}

/// Returns the round's steps that this trainer has taken, and records them unless its cursor
/// implies them. At the end it always does, since the job's step may lag behind the trainer's.
fn record_place(job: &Job, group: &str, is_end: bool) -> Result<u64> {
    let (reader, step) = (job.instance() as usize, job.current_step()?);
    let taken = Record::update_round(job, group, |round| {
        let Split::Shares { readers, .. } = &round.split else { return 0 };
        let (known, epochs) = (readers[reader], round.epochs);
        let taken = round.taken(known, step);
        let holds = !is_end && known.is_some_and(|it| it.epochs == epochs && it.step <= step);
        if !holds && let Split::Shares { readers, .. } = &mut round.split {
            readers[reader] = Some(Cursor { step, taken, epochs });
        }
        taken
    });
    Ok(taken?.unwrap_or(0))
}
