//! One trainer's run: its epochs, its progress, and the test at the end.

use std::time::{Duration, Instant};

use sateen_client::Job;

use crate::examples::Examples;
use crate::file::DataFile;
use crate::model::Model;
use crate::score::{auc, log_loss};
use crate::source::{Share, Source};
use crate::synthetic::Clicks;
use crate::{Data, Options, Result};

const PROGRESS_EVERY: Duration = Duration::from_secs(2);
const TEST_BATCH: usize = 1024;

/// Trains as one instance of a trainer group. Instance 0 also shows progress, and runs the test.
pub fn train(options: &Options) -> Result<()> {
    let job = Job::connect()?;
    let trained = train_in(&job, options);
    if let Some(error) = trained.as_ref().err().filter(|error| error.is_bad_input()) {
        // A restart would meet the same input. If the master cannot be told, it finds that out.
        let _ = job.give_up(&error.to_string());
    }
    trained
}

fn train_in(job: &Job, options: &Options) -> Result<()> {
    let leads = job.instance() == 0;
    let (mut data, test): (Box<dyn Source>, Option<Box<dyn Source>>) = match &options.data {
        Data::Synthetic { rows } => {
            (Box::new(Clicks::train(*rows)), Some(Box::new(Clicks::test())))
        }
        Data::Files(files) => {
            let (train, test) = DataFile::open(files)?;
            if leads {
                eprintln!("{}", train.describe());
            }
            (Box::new(train), test.map(|test| Box::new(test) as _))
        }
    };
    let model = Model::declare(job, options.factors)?;
    let share = Share {
        reader: job.instance() as usize,
        readers: job.instances() as usize,
        batch_size: options.batch_size,
    };

    let (first_step, mut step) = (job.current_step()?, 0);
    let (mut batch, mut progress) = (Examples::default(), Progress::new());
    for epoch in 1..=options.epochs {
        data.rewind()?;
        while share.step(&mut *data, (step >= first_step).then_some(&mut batch))? {
            step += 1;
            if step > first_step {
                progress.loss += model.learn(&batch)?;
                progress.records += batch.len();
                job.step()?;
            }
            if leads && progress.since.elapsed() >= PROGRESS_EVERY {
                progress.show(job, epoch, options.epochs, step)?;
            }
        }
        if leads {
            progress.show(job, epoch, options.epochs, step)?;
        }
    }
    job.finish()?;
    if leads && step <= first_step {
        eprintln!(
            "the job is at step {first_step}, and these epochs end at step {step}; raise --epochs to train on"
        );
    }
    if let Some(mut test) = test.filter(|_| leads) {
        // In async mode the others may still be training.
        job.wait_for_step(step)?;
        evaluate(job, &model, &mut *test)?;
    }
    Ok(())
}

/// What this trainer has done since it last said so.
struct Progress {
    since: Instant,
    records: usize,
    loss: f64,
}

impl Progress {
    fn new() -> Self {
        Self { since: Instant::now(), records: 0, loss: 0.0 }
    }

    fn show(&mut self, job: &Job, epoch: u64, epochs: u64, step: u64) -> Result<()> {
        let Self { since, records, loss } = std::mem::replace(self, Self::new());
        if records > 0 {
            let (loss, rate) =
                (loss / records as f64, records as f64 / since.elapsed().as_secs_f64());
            eprintln!(
                "epoch {epoch}/{epochs}, step {step}: loss {loss:.4}, {rate:.0} records/s in this trainer"
            );
            job.report(&[("loss", loss)])?;
        }
        Ok(())
    }
}

fn evaluate(job: &Job, model: &Model, test: &mut dyn Source) -> Result<()> {
    let (mut batch, mut predictions) = (Examples::default(), Vec::new());
    while (Share { reader: 0, readers: 1, batch_size: TEST_BATCH }).step(test, Some(&mut batch))? {
        predictions.extend(model.predict(&batch)?);
    }
    let records = predictions.len();
    let loss = predictions.iter().map(|&(log_odds, label)| log_loss(log_odds, label)).sum::<f64>()
        / records as f64;
    job.report(&[("logloss", loss)])?;
    match auc(&mut predictions) {
        Some(auc) => {
            println!("test AUC {auc:.4}, log loss {loss:.4}, on {records} records");
            job.report(&[("auc", auc)])?;
        }
        None => println!(
            "test log loss {loss:.4}; no AUC, because all {records} records have the same label"
        ),
    }
    Ok(())
}
