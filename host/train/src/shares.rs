//! Training on a fixed share of the records, so that runs repeat.

use std::{env, io};

use sateen_client::Job;
use sateen_spec::{Home, var};

use crate::examples::Examples;
use crate::source::{Share, Source};
use crate::{Error, Options, Result};

/// Gives `learn` each batch with its epoch. In instance 0, it returns when all trainers are through.
pub(crate) fn train(
    job: &Job,
    data: &mut dyn Source,
    options: &Options,
    mut learn: impl FnMut(u64, &Examples) -> Result<()>,
) -> Result<()> {
    let reader = job.instance() as usize;
    let readers = first_size().map_err(|error| Error::Input(error.to_string()))?;
    if reader >= readers {
        eprintln!(
            "warning: this trainer has nothing to do, since the records are split among the first {readers}; only with --pieces do added trainers get some"
        );
        return Ok(job.finish()?);
    }
    let share = Share { reader, readers, batch_size: options.batch_size };
    let (first_step, mut step, mut batch) = (job.current_step()?, 0, Examples::default());
    for epoch in 0..options.epochs {
        data.rewind()?;
        while share.step(data, (step >= first_step).then_some(&mut batch))? {
            step += 1;
            if step > first_step {
                learn(epoch, &batch)?;
            }
            if job.is_leaving() {
                eprintln!(
                    "warning: scaled away at step {step}, so 1 in {readers} records is left out from here on; only with --pieces do the other trainers take them over"
                );
                return Ok(());
            }
        }
    }
    job.finish()?;
    if reader == 0 {
        if step <= first_step {
            eprintln!(
                "the job is at step {first_step}, and these epochs end at step {step}; raise --epochs to train on"
            );
        }
        // In async mode the others may still be training.
        job.wait_for_step(step)?;
    }
    Ok(())
}

/// The size that the job file gives this container's group. Under its current size, a step would
/// mean other records to a trainer that starts after a scaling than to the rest.
fn first_size() -> io::Result<usize> {
    let [job, group] = [var::JOB, var::GROUP].map(|name| env::var(name).unwrap_or_default());
    let dir =
        Home::from_env()?.job(&job).map_err(|unknown| io::Error::other(unknown.to_string()))?;
    Ok(dir.stored_job()?.job.group(&group).map_or(0, |group| group.instances as usize))
}
