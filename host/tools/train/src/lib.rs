//! `sateen train` and `sateen predict`: logistic regression and a factorization machine, on streamed
//! files or on generated clicks. It is an ordinary user of the client.

mod examples;
mod features;
mod fields;
mod file;
mod head;
mod input_files;
mod labels;
mod layout;
mod libsvm;
mod lines;
mod model;
mod parquet;
mod paths;
mod pieces;
mod plan;
mod predict;
mod progress;
mod reader;
mod record;
mod rounds;
mod row;
mod schema;
mod score;
mod shares;
mod source;
mod synthetic;
mod training;
mod unlabelled;
mod value;

use std::path::PathBuf;

pub use predict::predict;
pub use sateen_text::Encoding;
pub use training::train;

#[derive(Clone, Debug)]
pub struct Options {
    pub data: Data,
    /// The size of a feature's factor vector; `None` for logistic regression.
    pub factors: Option<usize>,
    pub epochs: u64,
    /// The number of records in each trainer's batch.
    pub batch_size: usize,
    /// Whether records are handed out on demand, in pieces, and not split into fixed shares.
    pub pieces: bool,
}

#[derive(Clone, Debug)]
pub enum Data {
    Files(Files),
    Synthetic { rows: u64 },
}

/// The input files, and how to read them. A column is given by header name, or by number from 1.
#[derive(Clone, Debug, Default)]
pub struct Files {
    /// Paths or glob patterns of the training files, which are read as one sequence.
    pub train: Vec<PathBuf>,
    pub test: Vec<PathBuf>,
    /// The files' format. `None` detects it from their content.
    pub format: Option<Format>,
    /// The encoding of files without a byte-order mark. `None` means UTF-8.
    pub encoding: Option<&'static Encoding>,
    pub label: Option<String>,
    pub positive: Option<String>,
    pub ignore: Vec<String>,
    pub categorical: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Csv,
    Libsvm,
    Parquet,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A file or an option is wrong.
    #[error("{0}")]
    Input(String),
    #[error(transparent)]
    Job(#[from] sateen_client::Error),
    /// The predictions cannot be written.
    #[error(transparent)]
    Output(#[from] std::io::Error),
}

impl Error {
    pub fn is_bad_input(&self) -> bool {
        matches!(self, Self::Input(_) | Self::Job(sateen_client::Error::Invalid(_)))
    }
}

type Result<T> = std::result::Result<T, Error>;
