//! Training on pieces, which are handed out on demand.

use std::env;

use sateen_client::{self as client, Job, Piece};
use sateen_spec::var;

use crate::examples::Examples;
use crate::source::Source;
use crate::{Error, Options, Result};

/// Enough for the round trip of a request to matter little, and few to repeat after a crash.
const LEAST_BATCHES: u64 = 8;
/// Each trainer keeps the place of every piece.
const LEAST_RECORDS: u64 = 1024;

/// The records of a piece, which are whole batches.
pub(crate) fn size(options: &Options) -> u64 {
    let batch = options.batch_size as u64;
    LEAST_RECORDS.next_multiple_of(batch).max(LEAST_BATCHES * batch)
}

/// Gives `learn` each batch with its epoch, until all pieces are finished or this trainer leaves.
pub(crate) fn train(
    job: &Job,
    data: &mut dyn Source,
    entries: u64,
    options: &Options,
    mut learn: impl FnMut(u64, &Examples) -> Result<()>,
) -> Result<()> {
    // Another group may have other data.
    let name = env::var(var::GROUP).unwrap_or_default();
    let (first_step, mut first_epoch, mut batch) = (job.current_step()?, None, Examples::default());
    for piece in job.pieces(&name, entries, size(options), options.epochs)? {
        let Piece { epoch, records, .. } =
            piece.map_err(|error| explain(error, entries, options))?;
        if *first_epoch.get_or_insert(epoch) != epoch {
            data.end_pass()?;
        }
        data.seek(records.start)?;
        for start in records.clone().step_by(options.batch_size) {
            batch.clear();
            for _ in (start..records.end).take(options.batch_size) {
                if !data.next(Some(&mut batch))? {
                    return Err(Error::Input("the training file has shrunk".into()));
                }
            }
            learn(epoch, &batch)?;
        }
    }
    if job.is_leaving() {
        eprintln!("scaled away at step {}", job.current_step()?);
    } else if job.instance() == 0 && first_epoch.is_none() && first_step > 0 {
        eprintln!(
            "the job is at step {first_step}, and no piece is left; raise --epochs to train on"
        );
    }
    data.end_pass()
}

/// The servers refuse pieces that are cut otherwise than before, with advice for a program's author.
fn explain(error: client::Error, entries: u64, options: &Options) -> Error {
    let client::Error::Invalid(why) = error else { return error.into() };
    let (why, piece) = (why.split(';').next().unwrap_or_default(), size(options));
    Error::Input(format!(
        "{why}, but this data and --batch-size make size={entries} and piece={piece}"
    ))
}
