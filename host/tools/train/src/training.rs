//! One trainer's run: its plan, its training, and the test at the end.

use std::env;

use sateen_client::Job;
use sateen_spec::var;

use crate::examples::Examples;
use crate::model::Model;
use crate::plan::{Inputs, Opened};
use crate::progress::Progress;
use crate::record::Record;
use crate::rounds::Split;
use crate::score::Scores;
use crate::source::{Share, Source};
use crate::{Options, Result, pieces, shares};

const TEST_BATCH: usize = 1024;
const KEEPS_ITS_SIZE: &str = "each of its trainers has a fixed share of the records; start `sateen train` with --pieces to scale it";

/// Trains as one instance of a trainer group. Instance 0, which is the last to be scaled away, also
/// shows progress and runs the test.
pub fn train(options: &Options) -> Result<()> {
    let [name, group] = [var::JOB, var::GROUP].map(|name| env::var(name).unwrap_or_default());
    let mut given = Inputs::find(options);
    let pieces = options
        .pieces
        .then(|| Split::Pieces { size: pieces::size(options.batch_size), finished: 0 });
    // Counting records is slow, and steps wait for an added trainer once it has connected. So it
    // counts first, connected as a reader. The real plan is made later, and meets any error again.
    if let (Ok(given), Some(split)) = (&mut given, &pieces)
        && let Ok(reader) = Job::connect_to(&name)
    {
        let _ = Record::read(&reader)
            .and_then(|mut it| given.plan(&reader, &group, split.clone(), &mut it));
    }
    let job = Job::connect()?;
    let trained = given.and_then(|given| train_in(&job, &group, given, pieces, options));
    if let Some(error) = trained.as_ref().err().filter(|error| error.is_bad_input()) {
        // A restart would meet the same input. If the master cannot be told, it finds that out.
        let _ = job.give_up(&error.to_string());
    }
    trained
}

fn train_in(
    job: &Job,
    group: &str,
    mut given: Inputs<'_>,
    pieces: Option<Split>,
    options: &Options,
) -> Result<()> {
    let (leads, batch_size) = (job.instance() == 0, options.batch_size);
    let split = match pieces {
        Some(pieces) => pieces,
        None => {
            let readers = job.keep_instances(KEEPS_ITS_SIZE)?;
            if job.instance() >= readers {
                eprintln!(
                    "this trainer has nothing to do, since the records are split among the first {readers}; only with --pieces do added trainers get some"
                );
                return Ok(job.finish()?);
            }
            Split::Shares { batch_size, steps: None, readers: vec![None; readers as usize] }
        }
    };
    let (round, remarks) = Record::update(job, |record| {
        record.choose_model(job, options)?;
        given.plan(job, group, split.clone(), record)
    })?;
    let Some(Opened { mut train, test, entries, .. }) = given.opened else { return Ok(()) };
    if leads {
        train.describe().iter().chain(&remarks).for_each(|line| eprintln!("{line}"));
    }
    let model = Model::declare(job, options.factors)?;
    let mut progress = Progress::new(job, options.epochs);
    let learn = |epoch: u64, batch: &Examples| {
        let loss = model.learn(batch)?;
        job.step()?;
        if leads { progress.add(epoch, batch.len(), loss) } else { Ok(()) }
    };
    match &round {
        Some(round) if options.pieces => {
            pieces::train(job, (&mut *train, entries), batch_size, group, round, learn)?
        }
        Some(round) => shares::train(job, &mut *train, group, round, learn)?,
        None => job.finish()?,
    }
    progress.show()?;
    if let Some(mut test) = test.filter(|_| leads && !job.is_leaving()) {
        evaluate(job, &model, &mut *test)?;
    }
    Ok(())
}

fn evaluate(job: &Job, model: &Model, test: &mut dyn Source) -> Result<()> {
    let (mut batch, mut predictions) = (Examples::default(), Vec::new());
    while (Share { reader: 0, readers: 1, batch_size: TEST_BATCH }).step(test, Some(&mut batch))? {
        predictions.extend(model.predict(&batch)?);
    }
    let scores = Scores::of(predictions);
    println!("test {scores}");
    let auc = scores.auc.map(|auc| ("auc", auc));
    Ok(job.report(&Vec::from_iter([("logloss", scores.log_loss)].into_iter().chain(auc)))?)
}
