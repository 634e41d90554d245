//! Prints and reports a trainer's loss and speed since its last progress line.

use std::mem::{replace, take};
use std::time::{Duration, Instant};

use sateen_client::Job;

use crate::Result;

const SHOW_EVERY: Duration = Duration::from_secs(2);

pub(crate) struct Progress<'a> {
    job: &'a Job,
    epochs: u64,
    /// The last batch's epoch, from 0, and the trainer's step count after that batch.
    epoch: u64,
    step: u64,
    since: Instant,
    records: usize,
    loss: f64,
}

impl<'a> Progress<'a> {
    pub(crate) fn new(job: &'a Job, epochs: u64) -> Self {
        Self { job, epochs, epoch: 0, step: 0, since: Instant::now(), records: 0, loss: 0.0 }
    }

    /// Counts a batch whose step has ended, with the sum of its losses.
    pub(crate) fn add(&mut self, epoch: u64, records: usize, loss: f64) -> Result<()> {
        if epoch != self.epoch || self.since.elapsed() >= SHOW_EVERY {
            self.show()?;
        }
        (self.epoch, self.step) = (epoch, self.job.current_step()?);
        self.records += records;
        self.loss += loss;
        Ok(())
    }

    pub(crate) fn show(&mut self) -> Result<()> {
        if self.records == 0 {
            return Ok(());
        }
        let (records, since) = (take(&mut self.records), replace(&mut self.since, Instant::now()));
        let loss = take(&mut self.loss) / records as f64;
        let rate = records as f64 / since.elapsed().as_secs_f64();
        let (epoch, epochs, step) = (self.epoch + 1, self.epochs, self.step);
        eprintln!(
            "epoch {epoch}/{epochs}, step {step}: loss {loss:.4}, {rate:.0} records/s in this trainer"
        );
        Ok(self.job.report(&[("loss", loss)])?)
    }
}
