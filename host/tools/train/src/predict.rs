//! `sateen predict`: a saved model's probability for each record of some files.

use std::io::Write;
use std::path::Path;

use crate::examples::Examples;
use crate::file::{DataFile, Entry};
use crate::model::Model;
use crate::record::{NOTE, Record};
use crate::schema::ModelColumns;
use crate::score::Scores;
use crate::source::Source;
use crate::{Error, Files, Result, paths};

const BATCH: usize = 1024;

/// Writes a line for each record of `files.test`. A line that is no record gets `nan`, so that all
/// others keep their places. If any records have labels, their scores go to standard error.
pub fn predict(dir: &Path, files: Files, to: &mut impl Write) -> Result<()> {
    let test = paths::expand(&files.test)?;
    let model = sateen_client::open(dir)?;
    let (saved, note) = (model.snapshot(), model.notes().remove(NOTE));
    let (path, record) = (model.checkpoint().unwrap_or_default(), Record::parse(note.as_deref())?);
    if saved.dim("linear") != Ok(1) || saved.dense("bias").map(<[_]>::len) != Ok(1) {
        return Err(Error::Input(format!(
            "{}: this is no model of `sateen train`; serve it with `sateen.open` in Python",
            path.display()
        )));
    }
    let has_factors = record.factors.is_some() || (note.is_none() && saved.dim("factors").is_ok());
    let mut data = open(&Files { test, positive: record.positive.clone(), ..files }, record)?;
    eprintln!("step {} of {}", saved.step(), path.display());
    data.describe().iter().for_each(|line| eprintln!("{line}"));

    let (mut batch, mut entries, mut labelled) = (Examples::default(), Vec::new(), Vec::new());
    loop {
        batch.clear();
        while entries.len() < BATCH
            && let Some(entry) = data.next_entry(&mut batch)?
        {
            entries.extend(std::iter::repeat_with(|| Entry::Bad).take(data.empty_records()));
            entries.push(entry);
        }
        let is_last = entries.len() < BATCH;
        let mut predictions = Model::predict_from(&saved, has_factors, &batch)?.into_iter();
        for entry in entries.drain(..) {
            match entry {
                Entry::Title => {}
                Entry::Bad => writeln!(to, "nan")?,
                Entry::Record(label) => {
                    let (log_odds, _) = predictions.next().expect("each record has a prediction");
                    // In `f32`, probabilities near 1 would tie where their log-odds do not.
                    writeln!(to, "{}", 1.0 / (1.0 + libm::exp(-f64::from(log_odds))))?;
                    labelled.extend(label.map(|label| (log_odds, label)));
                }
            }
        }
        if is_last {
            break;
        }
    }
    to.flush()?;
    if !labelled.is_empty() {
        eprintln!("{}", Scores::of(labelled));
    }
    Ok(())
}

/// Opens the files as those of the first group of trainers whose columns they have.
fn open(files: &Files, record: Record) -> Result<DataFile> {
    let open = |last| {
        let columns = record.columns.clone();
        DataFile::open_unlabelled(files, &mut ModelColumns { columns, last, ..Default::default() })
    };
    let mut shapes = record.groups.values().map(|it| it.last.clone());
    open(shapes.next().flatten()).or_else(|error| shapes.find_map(|it| open(it).ok()).ok_or(error))
}
