//! `sateen train`: logistic regression and a factorization machine, on streamed files or on
//! generated clicks. It is an ordinary user of the client.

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
mod value;

use std::path::PathBuf;

pub use sateen_text::Encoding;
pub use training::train;

#[derive(Clone, Debug)]
pub struct Options {
    pub data: Data,
    /// The size of a feature's factor vector; `None` for logistic regression.
    pub factors: Option<usize>,
    pub epochs: u64,
    /// For each trainer.
    pub batch_size: usize,
    /// Records are handed out on demand, and not split in a fixed way.
    pub pieces: bool,
}

#[derive(Clone, Debug)]
pub enum Data {
    Files(Files),
    Synthetic { rows: u64 },
}

/// A column is a header name, or a number from 1.
#[derive(Clone, Debug, Default)]
pub struct Files {
    /// Paths or patterns. Their files are read as one.
    pub train: Vec<PathBuf>,
    pub test: Vec<PathBuf>,
    /// `None` finds it from the content.
    pub format: Option<Format>,
    /// This holds for files without a byte-order mark, which are otherwise UTF-8.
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
}

impl Error {
    pub fn is_bad_input(&self) -> bool {
        matches!(self, Self::Input(_) | Self::Job(sateen_client::Error::Invalid(_)))
    }
}

type Result<T> = std::result::Result<T, Error>;
