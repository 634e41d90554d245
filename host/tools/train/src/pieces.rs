//! Training on pieces, which are handed out on demand.

use sateen_client::{self as client, Job, Piece};

use crate::examples::Examples;
use crate::record::Record;
use crate::rounds::{Round, Split, WARM_START_ADVICE};
use crate::source::Source;
use crate::{Error, Result};

/// The fewest batches in a piece: enough to amortize its request, and few to repeat after a crash.
const LEAST_BATCHES: u64 = 8;
/// The fewest records in a piece, since each trainer keeps the file offset of every piece.
const LEAST_RECORDS: u64 = 1024;

/// The number of records in a piece, which is a whole number of batches.
pub(crate) fn size(batch_size: usize) -> u64 {
    let batch = batch_size as u64;
    LEAST_RECORDS.next_multiple_of(batch).max(LEAST_BATCHES * batch)
}

/// Gives `learn` each batch with its epoch, until all pieces are finished or this trainer leaves.
pub(crate) fn train(
    job: &Job,
    (data, entries): (&mut dyn Source, u64),
    batch_size: usize,
    group: &str,
    round: &Round,
    mut learn: impl FnMut(u64, &Examples) -> Result<()>,
) -> Result<()> {
    let Split::Pieces { size, finished } = round.split else { return Ok(()) };
    if finished >= round.epochs {
        return Ok(());
    }
    let name = |number: u64| if number == 0 { group.into() } else { format!("{group}/{number}") };
    let (mut first_epoch, mut batch) = (None, Examples::default());
    if round.number > 1 {
        job.forget_pieces(&name(round.number - 1))?;
    }
    for piece in
        job.pieces(&name(round.number), entries, size, round.epochs.saturating_sub(round.done))?
    {
        let Piece { epoch, records, .. } = piece.map_err(|error| explain(error, entries, size))?;
        if *first_epoch.get_or_insert(epoch) != epoch {
            data.end_pass()?;
        }
        data.seek(records.start)?;
        for start in records.clone().step_by(batch_size) {
            batch.clear();
            for _ in (start..records.end).take(batch_size) {
                if !data.next(Some(&mut batch))? {
                    return Err(Error::Input("the training file has shrunk".into()));
                }
            }
            learn(round.done + epoch, &batch)?;
        }
    }
    if job.is_leaving() {
        eprintln!("scaled away at step {}", job.current_step()?);
    } else {
        Record::update_round(job, group, |round| {
            round.split = Split::Pieces { size, finished: round.epochs }
        })?;
    }
    data.end_pass()
}

/// Rewords the servers' refusal of a changed piece size or count, whose advice is for programmers.
fn explain(error: client::Error, entries: u64, size: u64) -> Error {
    let client::Error::Invalid(why) = error else { return error.into() };
    let why = why.split(';').next().unwrap_or_default();
    Error::Input(format!(
        "{why}, but this data and --batch-size make size={entries} and piece={size}; resume with the same, {WARM_START_ADVICE}"
    ))
}
