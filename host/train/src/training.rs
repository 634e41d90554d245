//! One trainer's run: its data, its training, and the test at the end.

use sateen_client::Job;

use crate::examples::Examples;
use crate::file::DataFile;
use crate::model::Model;
use crate::progress::Progress;
use crate::score::{auc, log_loss};
use crate::source::{Share, Source};
use crate::synthetic::Clicks;
use crate::{Data, Options, Result, pieces, shares};

const TEST_BATCH: usize = 1024;

struct Input {
    train: Box<dyn Source>,
    test: Option<Box<dyn Source>>,
    description: Option<String>,
    /// Of `train`. They are counted only for pieces.
    entries: Option<u64>,
}

/// Trains as one instance of a trainer group. Instance 0, which is the last to be scaled away, also
/// shows progress and runs the test.
pub fn train(options: &Options) -> Result<()> {
    // Counting takes its time, and once a new trainer has connected, steps wait for it.
    let input = Input::open(options);
    let job = Job::connect()?;
    let trained = input.and_then(|input| train_in(&job, input, options));
    if let Some(error) = trained.as_ref().err().filter(|error| error.is_bad_input()) {
        // A restart would meet the same input. If the master cannot be told, it finds that out.
        let _ = job.give_up(&error.to_string());
    }
    trained
}

impl Input {
    fn open(options: &Options) -> Result<Self> {
        let (mut train, test, description): (Box<dyn Source>, Option<Box<dyn Source>>, _) =
            match &options.data {
                Data::Synthetic { rows } => {
                    (Box::new(Clicks::train(*rows)), Some(Box::new(Clicks::test())), None)
                }
                Data::Files(files) => {
                    let (train, test) = DataFile::open(files)?;
                    let description = train.describe();
                    (Box::new(train), test.map(|test| Box::new(test) as _), Some(description))
                }
            };
        let entries = options.pieces.then(|| train.index(pieces::size(options))).transpose()?;
        Ok(Self { train, test, description, entries })
    }
}

fn train_in(job: &Job, mut input: Input, options: &Options) -> Result<()> {
    let leads = job.instance() == 0;
    if let Some(description) = input.description.filter(|_| leads) {
        eprintln!("{description}");
    }
    let model = Model::declare(job, options.factors)?;
    let mut progress = Progress::new(job, options.epochs);
    let learn = |epoch: u64, batch: &Examples| {
        let loss = model.learn(batch)?;
        job.step()?;
        if leads { progress.add(epoch, batch.len(), loss) } else { Ok(()) }
    };
    match input.entries {
        Some(entries) => pieces::train(job, &mut *input.train, entries, options, learn)?,
        None => shares::train(job, &mut *input.train, options, learn)?,
    }
    progress.show()?;
    if let Some(mut test) = input.test.filter(|_| leads && !job.is_leaving()) {
        evaluate(job, &model, &mut *test)?;
    }
    Ok(())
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
