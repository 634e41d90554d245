//! `sateen train` and `sateen predict`.

use std::io::{self, BufWriter};
use std::path::PathBuf;

use clap::{Args, ValueEnum, value_parser};
use sateen_model::Error;
use sateen_text::Encoding;
use sateen_train::{Data, Files, Format, Options};

use crate::Result;
use crate::output::unless_closed;

const DEFAULT_FACTORS: u32 = 8;

#[derive(Args)]
#[command(after_help = "A COLUMN is a header name, or a number from 1.")]
pub(crate) struct TrainArguments {
    /// The training files: paths or patterns such as 'day-*.csv.gz', read as one file
    #[arg(long, value_name = "FILE", num_args = 1.., required_unless_present = "synthetic")]
    data: Vec<PathBuf>,
    /// The files to report AUC and log loss on
    #[arg(long, value_name = "FILE", num_args = 1..)]
    test: Vec<PathBuf>,
    /// Train and test on generated clicks instead of files
    #[arg(long, value_name = "ROWS", value_parser = value_parser!(u64).range(1..))]
    #[arg(conflicts_with_all = ["data", "test", "format", "encoding", "label", "positive", "ignore", "categorical"])]
    synthetic: Option<u64>,
    /// [default: found from the content]
    #[arg(long)]
    format: Option<FormatArgument>,
    /// The encoding of files without a byte-order mark, such as windows-1252 [default: utf-8]
    #[arg(long, value_name = "NAME", value_parser = encoding)]
    encoding: Option<&'static Encoding>,
    /// [default: the column named `label`, or else the last]
    #[arg(long, value_name = "COLUMN")]
    label: Option<String>,
    /// The label that counts as a click [default: labels are 0 and 1, or -1 and 1]
    #[arg(long, value_name = "VALUE", allow_negative_numbers = true)]
    positive: Option<String>,
    /// Leave a column out
    #[arg(long, value_name = "COLUMN")]
    ignore: Vec<String>,
    /// Take a column's numbers only as names, and do not bucket them
    #[arg(long, value_name = "COLUMN")]
    categorical: Vec<String>,
    #[arg(long, default_value = "lr")]
    model: ModelArgument,
    /// The size of each feature's vector in `fm` [default: 8]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=1024))]
    factors: Option<u32>,
    /// Passes over these files, with those before a resume
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u64).range(1..))]
    epochs: u64,
    /// Records in each trainer's step
    #[arg(long, value_name = "N", default_value_t = 256, value_parser = value_parser!(u32).range(1..=1 << 20))]
    batch_size: u32,
    /// Hand out records on demand, so that fast trainers do more and the group can be scaled
    #[arg(long)]
    pieces: bool,
}

#[derive(Args)]
pub(crate) struct PredictArguments {
    /// A checkpoint of `sateen train`, or a folder of them
    dir: PathBuf,
    /// The files, with or without the label: paths or patterns, read as one file
    #[arg(long, value_name = "FILE", num_args = 1.., required = true)]
    data: Vec<PathBuf>,
    /// [default: found from the content]
    #[arg(long)]
    format: Option<FormatArgument>,
    /// The encoding of files without a byte-order mark, such as windows-1252 [default: utf-8]
    #[arg(long, value_name = "NAME", value_parser = encoding)]
    encoding: Option<&'static Encoding>,
}

#[derive(Clone, Copy, ValueEnum)]
enum FormatArgument {
    /// Fields between commas, semicolons, tabs, bars, `::` or spaces
    Csv,
    /// A label, then INDEX:VALUE or FIELD:INDEX:VALUE for each feature
    #[value(alias = "libfm", alias = "libffm")]
    Libsvm,
    /// Apache Parquet
    Parquet,
}

impl From<FormatArgument> for Format {
    fn from(format: FormatArgument) -> Self {
        match format {
            FormatArgument::Csv => Self::Csv,
            FormatArgument::Libsvm => Self::Libsvm,
            FormatArgument::Parquet => Self::Parquet,
        }
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum ModelArgument {
    /// Logistic regression
    Lr,
    /// Factorization machine
    Fm,
}

fn encoding(name: &str) -> std::result::Result<&'static Encoding, &'static str> {
    // Python spells it `latin-1`, which is a known label only without the hyphen.
    let find = |name: &str| Encoding::for_label_no_replacement(name.as_bytes());
    find(name)
        .or_else(|| find(&name.replace('-', "")))
        .ok_or("use a name such as windows-1252, latin1, shift_jis, gbk or utf-16le")
}

pub(crate) fn train(given: TrainArguments) -> Result {
    if given.factors.is_some() && given.model != ModelArgument::Fm {
        return Err(Error::bad_input("--factors needs --model fm"));
    }
    let files = Files {
        train: given.data,
        test: given.test,
        format: given.format.map(Format::from),
        encoding: given.encoding,
        label: given.label,
        positive: given.positive,
        ignore: given.ignore,
        categorical: given.categorical,
    };
    let options = Options {
        data: given.synthetic.map_or(Data::Files(files), |rows| Data::Synthetic { rows }),
        factors: (given.model == ModelArgument::Fm)
            .then(|| given.factors.unwrap_or(DEFAULT_FACTORS) as usize),
        epochs: given.epochs,
        batch_size: given.batch_size as usize,
        pieces: given.pieces,
    };
    sateen_train::train(&options).map_err(failure)
}

pub(crate) fn predict(given: PredictArguments) -> Result {
    let PredictArguments { dir, data, format, encoding } = given;
    let files =
        Files { test: data, format: format.map(Format::from), encoding, ..Files::default() };
    match sateen_train::predict(&dir, files, &mut BufWriter::new(io::stdout().lock())) {
        Err(sateen_train::Error::Output(error)) => unless_closed(Err(error)),
        outcome => outcome.map_err(failure),
    }
}

fn failure(error: sateen_train::Error) -> Error {
    if error.is_bad_input() { Error::bad_input(error) } else { Error::failed(error) }
}
